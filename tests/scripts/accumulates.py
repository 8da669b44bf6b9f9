"""A script that accumulates gradients, whose memory follows the padded batch: accumulates.py HOW.

One row is 25 times as long as any other. It prints the samples in its optimizer steps.
"""

import argparse
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("how")
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=8)
parser.add_argument("--rows", type=int, default=1600)
args = parser.parse_args()
ACCUMULATE = {"constant": 8, "derived": 16 // args.batch_size}.get(args.how, args.accumulate)


class Rows:
    def __len__(self):
        return args.rows

    def __getitem__(self, index):
        return torch.ones(400 if index == 37 else 4 + index % 13)


def pad(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids}


def pack(rows):
    return {"input_ids": torch.cat(rows)[None]}


def cut(rows):
    return pad([row[:16] for row in rows])


weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=1e-6)
collate = {"packs": pack, "cuts": cut}.get(args.how, pad)
loader = DataLoader(Rows(), args.batch_size, shuffle=True, collate_fn=collate)
step_sizes, samples = set(), 0
for step, batch in enumerate(loader, 1):
    ids = batch["input_ids"]
    activations = torch.ones(*ids.shape, 65536)  # 256 KiB a token
    time.sleep(0.02)
    (ids * weight).mean().backward()
    del activations
    samples += len(ids)
    if step % ACCUMULATE == 0 and args.how != "never_steps":
        optimizer.step()
        optimizer.zero_grad()
        step_sizes, samples = {*step_sizes, samples}, 0
print(sorted(step_sizes))
