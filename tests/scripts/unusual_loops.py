"""Loops and loaders as real code has them. All are healthy, but for those named `fails_*`."""

import os
import sys
import time
import types
from itertools import islice

import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler
from torch.utils.data.dataloader import (
    _InfiniteConstantSampler,
    _MultiProcessingDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

KIND, EPOCHS = sys.argv[1], 3


class Rows(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        if isinstance(index, list):
            return torch.stack([self[one] for one in index])
        time.sleep(0.005)
        return torch.full((8,), index / 160)


class Groups(Sampler):
    """It is its own iterator, and starts anew in each epoch, as lhotse's samplers do."""

    def __iter__(self):
        self.left = 40
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return list(range(4 * self.left, 4 * self.left + 4))


class Shares:
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for start in range(info.id if info else 0, 40, info.num_workers if info else 1):
            yield Rows()[list(range(4 * start, 4 * start + 4))]


class Feed:
    """No DataLoader: like fastai's, it gives torch's iterators an object that looks like one."""

    def __init__(self, num_workers):
        self.look_alike = types.SimpleNamespace(
            dataset=Shares(),
            num_workers=num_workers,
            _dataset_kind=1,
            _IterableDataset_len_called=None,
            _auto_collation=False,
            _index_sampler=_InfiniteConstantSampler(),
            drop_last=False,
            collate_fn=torch.as_tensor,
            pin_memory=False,
            pin_memory_device="",
            timeout=0,
            generator=None,
            prefetch_factor=2,
            persistent_workers=False,
            in_order=True,
            worker_init_fn=None,
            multiprocessing_context=None,
        )

    def __iter__(self):
        has_workers = self.look_alike.num_workers
        kind = _MultiProcessingDataLoaderIter if has_workers else _SingleProcessDataLoaderIter
        yield from kind(self.look_alike)


def make_loader():
    if KIND == "own_iterator":
        return DataLoader(Rows(), sampler=Groups(), batch_size=None)
    if KIND == "look_alike":
        return Feed(num_workers=1)
    if KIND == "peeks":
        next(iter(DataLoader(Rows(), batch_size=4)))
        distributed.init_process_group("gloo")
        return DataLoader(Rows(), batch_size=4, sampler=DistributedSampler(Rows(), shuffle=False))
    if KIND == "one_rank_reads":
        distributed.init_process_group("gloo")
    return DataLoader(Rows(), batch_size=4, shuffle=True)


def batches_of(loader):
    if KIND == "evaluates_at_once":  # and two loaders take turns
        other = DataLoader(Rows(), batch_size=4, shuffle=True, drop_last=True)
        own = None
        for batch in other:
            yield batch
            own = own or iter(loader)
            yield from islice(own, 1)
        return
    if KIND != "one_rank_reads":
        yield from loader
        return
    source = iter(loader) if not distributed.get_rank() else iter(())
    while True:
        message = [next(source, None)]
        distributed.broadcast_object_list(message)
        if message[0] is None:
            return
        yield message[0]


def step(model, optimizer, batch):
    time.sleep(0.005)
    loss = model(batch).square().mean()
    if KIND == "autograd_grad":
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
    elif KIND not in ("replayed", "never_trains"):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def evaluate(model):
    """Read whole, it would take hours."""
    with torch.no_grad():
        for batch in DataLoader(Rows(), batch_size=4, sampler=range(10**7)):
            model(batch)


def main():
    loader, model = make_loader(), torch.nn.Linear(8, 1)
    if distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, total, steps = torch.optim.SGD(model.parameters(), 0.01), 0.0, 0
    for _ in range(4 * (KIND == "replayed")):  # as to warm up and capture a CUDA graph
        model(torch.ones(4, 8)).sum().backward()
    for _ in range(1000 if KIND in ("replayed", "never_trains") else EPOCHS):
        losses = torch.zeros(40)
        for number, batch in enumerate(batches_of(loader)):
            step(model, optimizer, batch)
            total, steps = total + batch.sum().item(), steps + 1
            if KIND == "indexes_by_step":
                losses[number] = batch.mean()
            if KIND == "evaluates_at_once" and steps == 1:
                evaluate(model)
            if KIND == "fails_at_step_20" and steps == 20:
                raise OSError("the log is full")
    if not int(os.environ.get("RANK", 0)):
        print(steps, round(total))


if __name__ == "__main__":
    main()
