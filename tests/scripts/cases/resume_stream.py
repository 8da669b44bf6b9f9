"""A Trainer run on a sharded stream, which can be stopped at a checkpoint and resumed.

It resumes by skipping batches, and a stream's order depends on the number of workers. The last line
counts the rows that were trained on twice, or never.
"""

import argparse
import json
import pathlib
import time

import datasets
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--stop_at", type=int, default=0)
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--dataloader_num_workers", type=int, default=0)
own = parser.parse_args()
seen = []


def read(row):
    time.sleep(0.004)
    return row


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, row):
        time.sleep(0.01)
        seen.extend(row.tolist())
        return {"loss": self.weight.sum()}


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == own.stop_at:
            control.should_training_stop = control.should_save = True


stream = (
    datasets.Dataset.from_dict({"row": range(1280)}).to_iterable_dataset(num_shards=4).map(read)
)
args = TrainingArguments(
    "out",
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
    max_steps=160,
    save_strategy="no",
    per_device_train_batch_size=8,
    dataloader_num_workers=own.dataloader_num_workers,
)
Trainer(Net(), args, train_dataset=stream, callbacks=[Stop()]).train(
    resume_from_checkpoint=own.resume_from_checkpoint
)
first = pathlib.Path("first_part.json")
if own.resume_from_checkpoint:
    rows = json.loads(first.read_text()) + seen
    print("trained twice:", len(rows) - len(set(rows)), "never trained:", 1280 - len(set(rows)))
else:
    first.write_text(json.dumps(seen))
