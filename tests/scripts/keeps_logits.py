"""An evaluation whose batches give 8 MiB of logits each: keeps_logits.py HOW."""

import sys
import tempfile
from collections import deque

import torch
from torch.utils.data import DataLoader

HOW, WORDS = sys.argv[1], 8192


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        length = 4 + index // 8 * 60 // 120 if HOW == "sorted" else 32
        ids = (torch.arange(length) + index) % WORDS
        return {"input_ids": ids, "labels": ids}


class TinyLm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(WORDS, 4), torch.nn.Linear(4, WORDS)

    def forward(self, input_ids, labels):
        logits = self.head(self.embed(input_ids))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits}


def with_trainer():
    from transformers import Trainer, TrainingArguments

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    when = {"do_eval": True} if HOW == "trainer_at_the_end" else {"eval_strategy": "epoch"}
    trainer = Trainer(
        TinyLm(),
        TrainingArguments(tempfile.mkdtemp(), num_train_epochs=1000, **quiet, **when),
        train_dataset=Rows(400),
        eval_dataset=Rows(960),
        compute_metrics=lambda found: {"top": float(found.predictions.max())},
        preprocess_logits_for_metrics=(
            (lambda logits, _: logits.argmax(-1)) if HOW == "trainer_reduces" else None
        ),
    )
    trainer.train()
    trainer.evaluate()


@torch.no_grad()
def evaluate(model, loader):
    kept = deque(maxlen=8 if HOW == "last_few" else None)
    for batch in loader:  # evaluated
        logits = model(**batch)["logits"]
        if HOW == "numpy":
            kept.append(logits.numpy().copy())
        elif HOW in ("list", "last_few") or (HOW == "first_few" and len(kept) < 8):
            kept.append(logits)
    return len(kept)


def plainly():
    model = TinyLm()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train, held_out = DataLoader(Rows(8), 1, shuffle=True), DataLoader(Rows(960), 8)
    for _ in range(10):
        for batch in train:
            model(**batch)["loss"].backward()
            optimizer.step()
        evaluate(model, held_out)


if __name__ == "__main__":
    with_trainer() if HOW.startswith("trainer") else plainly()
