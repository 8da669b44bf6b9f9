"""Builds its validation loader late, by the lines that built the training one, as mmengine does."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info


class Rows(list):
    may_use_workers = True

    def __getitem__(self, index):
        assert self.may_use_workers or not get_worker_info()
        return super().__getitem__(index)


def build(count, shuffle):
    rows = Rows(torch.rand(count, 4))
    rows.may_use_workers = shuffle
    return DataLoader(rows, 16, sampler=DistributedSampler(rows, 1, 0, shuffle=shuffle))


def loaders():
    for count, shuffle in ((256, True), (64, False)):
        yield build(count, shuffle)


def main():
    model, made, built = torch.nn.Linear(4, 1), loaders(), []
    for epoch in range(3):
        for number in range(2):
            built += [next(made)] if number == len(built) else []
            built[number].sampler.set_epoch(epoch)
            for batch in built[number]:
                loss = model(batch).sum()
                if not number:
                    loss.backward()


if __name__ == "__main__":
    main()
