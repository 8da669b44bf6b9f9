"""A small language model on a GPU, with one long row, that accumulates its gradients.

    python language_model.py [--fake] [--batch-size 2] [--accumulate 64]

It trains for an epoch, and prints the samples in its optimizer steps.
"""

import argparse

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

WORDS, LONGEST, ROWS = 50_257, 1024, 2048


class Rows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.arange(LONGEST if index == 1234 else 16 + index % 48)


def pad(rows):
    return {"input_ids": pad_sequence(rows, batch_first=True)}


class Real(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(WORDS, 256), torch.nn.Linear(256, WORDS)
        self.cuda()

    def forward(self, ids):
        ids = ids.cuda(non_blocking=True)
        logits = self.head(self.embed(ids))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


class Fake(torch.nn.Module):
    """A token takes 1 MiB of 16,000, so a batch of 16 fails on the long row alone."""

    def __init__(self):
        super().__init__()
        import fake_gpu

        fake_gpu.serve_scripts()
        self.gpu, self.weight = fake_gpu, torch.nn.Parameter(torch.ones(1))

    def forward(self, ids):
        self.gpu.stream.wait(until_queued=2)
        with self.gpu.memory.holding(ids.numel() * self.gpu.MIB):
            self.gpu.stream.launch(0.01)
        return (self.weight * ids).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fake", action="store_true")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=64)
    args = parser.parse_args()
    model = Fake() if args.fake else Real()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    step_sizes, samples = set(), 0
    loader = DataLoader(Rows(), args.batch_size, shuffle=True, collate_fn=pad)
    for step, batch in enumerate(loader, 1):
        model(batch["input_ids"]).backward()
        samples += len(batch["input_ids"])
        if step % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            step_sizes, samples = {*step_sizes, samples}, 0
    print(sorted(step_sizes))


if __name__ == "__main__":
    main()
