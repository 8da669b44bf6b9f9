"""A trainer that starts ranks and other programs. Each prints what its loader got."""

import multiprocessing
import os
import subprocess
import sys

import torch
from torch.utils.data import DataLoader


def make(length=8):
    return DataLoader(torch.ones(length), 2, shuffle=True)


def train(name, loader):
    for batch in loader:
        (torch.ones(1, requires_grad=True) * batch).sum().backward()
    is_hooked = hasattr(DataLoader.__iter__, "__wrapped__")
    print(name, loader.num_workers, is_hooked, os.environ.get("OMP_NUM_THREADS"), flush=True)


def start(*arguments, **variables):
    subprocess.run([sys.executable, *arguments], env=os.environ | variables, check=True)


if __name__ == "__main__":
    loader = make()
    if sys.argv[1:]:
        sys.exit(train(sys.argv[1], loader))
    start("-c", "from starts_programs import *; train('baseline', make())")
    rank = multiprocessing.get_context("spawn").Process(target=train, args=("spawned", loader))
    rank.start()
    rank.join()
    train("trainer", loader)
    start(__file__, "evaluation")
    start(__file__, "late-rank", LOCAL_RANK="1")
