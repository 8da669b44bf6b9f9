"""Labels that a named model has no place for, and healthy data that looks alike."""

import os
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info


class Photos:
    """Labels 0 to 9, but for those in ``odd``. Other keywords become attributes."""

    def __init__(self, size=96, odd=None, wait_s=0, **lists):
        self.size, self.odd, self.wait_s = size, {int(k): v for k, v in (odd or {}).items()}, wait_s
        vars(self).update(lists)

    def __len__(self):
        return self.size

    def label(self, index):
        return self.odd.get(index, index % 10)

    def __getitem__(self, index):
        time.sleep(self.wait_s)
        return torch.zeros(3, 32, 32), self.label(index)


class Masks(Photos):
    """Classes 0 to 2, with a void border. One pixel has any value in ``odd``."""

    void, dtype = 255, torch.int64

    def label(self, index):
        mask = torch.full((32, 32), index % 3, dtype=self.dtype)
        mask[0], mask[9, 9] = self.void, self.odd.get(index, 0)
        return mask


class CroppedMasks(Masks):
    """A class shows only at a second read, as if the first crop had missed it."""

    def label(self, index):
        mask, self.odd[index] = super().label(index), 3
        return mask


class Boxes(Photos):
    def label(self, index):
        labels = [self.odd[index]] if index in self.odd else [1, 2][: index % 3]
        return {"boxes": [[2.0, 2, 20, 20]] * len(labels), "labels": labels}


class Damaged(Photos):
    def __getitem__(self, index):
        if index == 13:
            raise OSError("image file is truncated")
        if index == 20:
            os._exit(3)
        if index == 42:
            return torch.zeros(1, 32, 32), 0
        return super().__getitem__(index)


def one_bad_row():
    return Photos(odd={77: 255})


def by_label(samples):
    return default_collate(sorted(samples, key=lambda sample: -sample[1]))


def sorted_in_batches(**options):
    return DataLoader(Damaged(**options), 8, collate_fn=by_label)


class Stream(IterableDataset):
    def __init__(self, **options):
        self.rows = Photos(**options)

    def __iter__(self):
        worker = get_worker_info()
        start, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.rows[index] for index in range(start, self.rows.size, step))


def sorted_stream():
    """Its first 1.5 s hold only the classes 0 and 1."""
    return Stream(size=200, odd={n: n % 2 if n < 190 else n - 188 for n in range(200)}, wait_s=0.01)


def sentences(row, **odd):
    rows = [{"input_ids": [1] * (5 + n % 7), "label": n % 3} for n in range(24)]
    rows[row] |= odd
    return rows
