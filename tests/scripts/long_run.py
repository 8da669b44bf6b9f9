"""A seeded run with validation, which prints what it was fed. Options plant a fault in it."""

import argparse
import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("fault", nargs="?", default="")
for name, default in {"epochs": 13, "at": 12, "workers": 2, "batch": 8, "samples": 64}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name in ("step-s", "read-s", "pause-s"):
    parser.add_argument(f"--{name}", type=float, default=0)
for name in ("persistent", "once", "stream", "pin", "rebuilds", "stateful"):
    parser.add_argument(f"--{name}", action="store_true")
for name in ("spawn", "forkserver"):
    parser.add_argument(f"--{name}", action="store_const", const=name, dest="start_method")
parser.add_argument("--accumulation", type=int, default=1)
args = parser.parse_args()
RANK, BAD, KEPT = int(os.environ.get("RANK", 0)), 41, []
IN_READS = ("spin", "sleep", "deadlock", "segfault", "exit", "hard-exit", "kill", "freeze", "raise")
IN_READS += ("unsendable", "slow-once", "debugger-in-read")
EPOCH = torch.zeros((), dtype=torch.int64).share_memory_()


def is_due(epoch):
    if epoch != args.at or (args.once and Path("struck").exists()):
        return False
    Path("struck").write_text(str(time.time()))
    return True


def strike():
    lock = threading.Lock()
    while args.fault == "spin":
        pass  # culprit: spin
    if args.fault == "sleep":
        time.sleep(3600)  # culprit: sleep
    if args.fault == "deadlock" and lock.acquire():
        lock.acquire()  # culprit: deadlock
    if args.fault == "segfault":
        ctypes.string_at(1)  # culprit: segfault
    if args.fault == "exit":
        sys.exit()  # culprit: exit
    if args.fault == "hard-exit":
        os._exit(0)
    if args.fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if args.fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    if args.fault == "raise":
        raise OSError("truncated file")  # culprit: raise
    if args.fault == "debugger-in-read":
        breakpoint()
    if args.fault == "slow-once":
        time.sleep(args.pause_s)


class Rows(Dataset):
    def __init__(self, length, is_faulty=False):
        self.length, self.is_faulty, self.epoch = length, is_faulty, EPOCH

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(args.read_s)
        if self.is_faulty and index == BAD and args.fault in IN_READS and is_due(self.epoch):
            strike()
            if args.fault == "unsendable":
                return index, torch.zeros(4), threading.Lock()
        return index, torch.rand(4) + np.random.rand(), None


class Stream(IterableDataset):
    def __init__(self, length):
        self.rows = Rows(length, True)

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        start, stride = (info.id, info.num_workers) if info else (0, 1)
        is_longer = args.fault == "uneven" and RANK == 0 and args.at == self.rows.epoch
        extra = args.batch if is_longer else 0
        first = RANK * 2 * len(self.rows)  # each rank has rows of its own
        return (self.rows[first + n] for n in range(start, len(self.rows) + extra, stride))


def collate(samples):
    indices, values, extras = zip(*samples, strict=True)
    return torch.tensor(indices), torch.stack(values), [one for one in extras if one]


class Model(torch.nn.Linear):
    def forward(self, inputs):
        if args.fault == "step" and is_due(EPOCH):
            time.sleep(3600)  # culprit: step
        return super().forward(inputs)


def loader_of(data, sampler=None, **options):
    kind = DataLoader
    if args.stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if args.start_method and options:
        options["multiprocessing_context"] = args.start_method
    return kind(data, args.batch, sampler=sampler, collate_fn=collate, **options)


def training_loader(data, sampler):
    options = {"num_workers": args.workers, "persistent_workers": args.persistent}
    return loader_of(
        data, sampler, shuffle=not (sampler or args.stream), pin_memory=args.pin, **options
    )


def settings(loader):
    return [loader.batch_size, loader.num_workers, loader.persistent_workers]


def update(model):
    """By hand, since torch.optim takes seconds to import."""
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
        weight.grad = None


def leak():
    if args.fault == "leak-files":
        KEPT.append(os.dup(1))
    if args.fault == "leak-shm":
        KEPT.append(torch.ones(1 << 14).share_memory_())
    if args.fault == "leak-memory":
        KEPT.append(np.ones(1 << 19, np.uint8))


def main():
    torch.manual_seed(0)
    np.random.seed(0)
    data, model, sampler = (
        Stream(args.samples) if args.stream else Rows(args.samples, True),
        Model(4, 1),
        None,
    )
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = None if args.stream else DistributedSampler(data)
    validation = loader_of(Rows(16))
    train = training_loader(data, sampler)
    length = None if args.stream else len(train)
    for epoch in range(1, args.epochs + 1):
        EPOCH.fill_(epoch)
        if sampler:
            sampler.set_epoch(epoch)
        if args.rebuilds:
            train = training_loader(Rows(args.samples), sampler)
        fed, losses = [], []
        for indices, values, _ in train:
            (loss := model(values).square().mean()).backward()
            update(model)
            fed.append(indices.tolist())
            losses.append(loss.item())
            time.sleep(args.step_s)
            leak()
        with torch.no_grad():
            score = sum(values.sum().item() for _, values, _ in validation)
        if args.fault == "checkpoint" and RANK == 0 and epoch == args.at:
            time.sleep(args.pause_s)
        if args.fault == "debugger" and is_due(epoch):
            breakpoint()
        if "RANK" in os.environ:
            distributed.barrier()
        line = {"rank": RANK, "epoch": epoch, "fed": fed, "losses": losses, "score": score}
        line |= {"train": settings(train), "validation": settings(validation), "length": length}
        if args.stateful:
            line["state"] = sorted(train.state_dict())
        os.write(1, (json.dumps(line | {"accumulation": args.accumulation}) + "\n").encode())


if __name__ == "__main__":
    if args.pin:
        from fake_pinning import pretend

        pretend()
    main()
