"""Plain PyTorch, with a validation loader, a log and checkpoints."""

import argparse
import importlib
import os
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler


def build(spec):
    module, name = spec.split(":")
    return getattr(importlib.import_module(module), name)()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", default="workloads:Light")
    parser.add_argument("--model", default="workloads:fast_device")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--ignored")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()

    data, model, sampler = build(args.data), build(args.model), None
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data)
    validation = DataLoader(torch.utils.data.Subset(data, range(64)), 32, shuffle=True)
    training = DataLoader(data, args.batch_size, sampler=sampler, num_workers=args.workers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    args.out.mkdir(exist_ok=True)
    for epoch in range(args.epochs):
        with (args.out / "log.txt").open("a") as log:
            print(sum(len(labels) for _, labels in validation), file=log)
        torch.save({"epoch": epoch, "model": model.state_dict()}, args.out / "last.pt")
        for inputs, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
