"""One loop that changes its dataset in the way that is named first. The second word is its workers.

It prints what each epoch's last batch holds.
"""

import random
import sys
import time
from types import SimpleNamespace

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torchvision import transforms

HOW, WORKERS = sys.argv[1], sys.argv[2]
EPOCHS = int(sys.argv[3]) if len(sys.argv) > 3 else 12
NOISE = 0


class Pictures:
    def __init__(self, length=256):
        self.rows, self.mixes, self.level, self.epoch = list(range(length)), True, 0, 0
        self.resize = transforms.Resize(8)
        self.options, self.calls, self.cache = SimpleNamespace(offset=0, lr=0.1), 0, {}

    def __len__(self):
        return len(self.rows)

    def close_mosaic(self):
        self.mixes = False  # closed

    def __getitem__(self, index):
        time.sleep(0.002)
        if HOW == "counts":
            self.calls += 1  # counted
        if HOW == "peeks":
            self.cache[index] = index
        value = self.rows[index] % 1 + self.mixes + self.level + self.options.offset + NOISE
        return self.resize(torch.full((1, 16, 16), value + self.calls / 1000)), index


class Mixer:
    is_on = True

    def __call__(self, samples):
        images, labels = default_collate(samples)
        return images + self.is_on, labels


class Shards(IterableDataset):
    def __init__(self):
        self.shards, self.once = list(range(64)), (n for n in range(600))
        self.passes = 0

    def __iter__(self):
        info, shards = get_worker_info(), list(self.shards)
        if HOW in ("shuffles_first", "unsplit"):
            random.shuffle(shards)
        if HOW == "counts_at_its_end":
            random.Random(self.passes).shuffle(shards)
        if HOW == "own_generator":
            random.Random().shuffle(shards)
        if info and HOW != "unsplit":
            shards = shards[info.id :: info.num_workers]
        if HOW == "cuts_its_list":
            self.shards = shards  # cut
        if HOW == "shuffles_its_share":
            random.shuffle(shards)
        rows = (1000 * shard + row for shard in shards for row in range(400))
        for row in self.once if HOW == "one_shot" else rows:
            time.sleep(0.001)
            yield torch.full((1, 8, 8), row / 64_000) + torch.rand(()), row
        if HOW == "counts_at_its_end":
            self.passes += 1


def before_epoch(epoch, data, loader):
    global NOISE
    if HOW == "method" and epoch == EPOCHS - 3:
        data.close_mosaic()
    if HOW == "library" and epoch == 4:
        data.resize.size = 12  # resized
    if HOW == "idle_library":
        data.resize.max_size = 100 + epoch  # which a square image never reaches
    if HOW == "collate" and epoch == 4:
        loader.collate_fn.is_on = False  # switched
    if HOW == "global":
        NOISE = epoch  # raised
    if HOW == "grows":
        data.rows += range(2000)  # grown
    if HOW == "unread":
        data.epoch, data.options.lr = epoch, 0.1 / (1 + epoch)
    if HOW == "peeks":
        data[epoch]


def main():
    is_stream = HOW in (
        "shuffles_first",
        "own_generator",
        "counts_at_its_end",
        "shuffles_its_share",
        "unsplit",
        "cuts_its_list",
        "one_shot",
    )
    data = Shards() if is_stream else Pictures()
    workers = {"num_workers": int(WORKERS[0]), "persistent_workers": WORKERS.endswith("p")}
    loader = DataLoader(data, 16, shuffle=not is_stream, collate_fn=Mixer(), **workers)
    held_out = Pictures(64)
    validation = DataLoader(held_out, 16, num_workers=1, persistent_workers=True)
    model = torch.nn.Conv2d(1, 1, 3)
    for epoch in range(EPOCHS):
        before_epoch(epoch, data, loader)
        seen = set()
        for step, (images, labels) in enumerate(loader):
            model(images).mean().backward()
            time.sleep(0.05 if HOW == "mid_epoch" else 0.005)
            seen.update(labels.tolist())
            if HOW == "mid_epoch" and step == 1:
                data.level += 1  # stepped
        print(epoch, len(seen), images.shape[-1], round(images.mean().item(), 1), flush=True)
        if HOW == "validation":
            held_out.level = epoch  # held out
            sum(len(labels) for _, labels in validation)


if __name__ == "__main__":
    main()
