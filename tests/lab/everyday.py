"""Data as people write it."""

import os
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, default_collate

COUNT = 24


def image(channels=3):
    return torch.rand(channels, 32, 32)


def pairs(make_image, make_target):
    return [(make_image(), make_target(n)) for n in range(COUNT)]


class Pictures:
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        picture = Image.new("RGB" if index % 5 else "L", (40 + index % 9, 48))
        return self.transform(picture) if self.transform else picture, index % 4


def augment():
    from torchvision import transforms

    crop = transforms.RandomResizedCrop(32)
    return transforms.Compose([transforms.Grayscale(3), crop, transforms.ToTensor()])


class ListsItsLabels:
    """Too slow to read whole, and only its last sample has the highest label."""

    targets = (*[0, 1] * 5000, 700)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        time.sleep(0.01)
        return image(), self.targets[index]


def plain():
    return pairs(image, lambda n: n % 4)


def many_classes():
    return pairs(image, lambda n: 200 * n)


def gray():
    return pairs(lambda: image(1), lambda n: n % 4)


def bytes_last():
    return pairs(lambda: np.zeros((32, 32, 3), np.uint8), lambda n: np.array([n % 4]))


def doubles_without_channels():
    return pairs(lambda: np.random.rand(32, 32), lambda n: n % 4 - 1)


def multi_label():
    return pairs(image, lambda n: [n % 2, 1, 0, 0, 1])


def ages():
    return pairs(image, lambda n: 20.5 + n)


def dicts():
    return [{"id": n, "path": "a.jpg", "img": image(), "label": n % 3} for n in range(COUNT)]


def picture_dicts():
    return [
        {"image": picture, "label": label}
        for picture, label in map(Pictures().__getitem__, range(COUNT))
    ]


def void_masks():
    return pairs(image, lambda n: torch.eye(32).long() * (255 if n % 2 else 4))


def float_masks():
    return [{"mask": torch.eye(32)[None], "image": image()} for _ in range(COUNT)]


def picture_masks():
    return pairs(lambda: Image.new("RGB", (40, 50)), lambda n: Image.new("P", (40, 50), n % 3))


def boxes():
    def target(n):
        return {"boxes": np.array([[2.0, 2, 20, 20]] * (n % 3)), "labels": [5] * (n % 3)}

    return pairs(lambda: torch.rand(1, 40, 48), target)


def tokens(label):
    rows = [{"text": "a", "input_ids": [1] * (5 + n * 7 % 20)} for n in range(COUNT)]
    return [row | label(n, len(row["input_ids"])) for n, row in enumerate(rows)]


def sentences():
    return tokens(lambda n, length: {"label": n % 3})


def tagged():
    return tokens(lambda n, length: {"labels": [-100, *[n % 7] * (length - 1)]})


def text():
    return tokens(lambda n, length: {})


def needs_padding():
    return [{"input_ids": torch.ones(5 + n * 7 % 60).long(), "labels": n % 2} for n in range(256)]


def one_gray_among_many():
    return [(image(1 if n == 9 else 3), 0) for n in range(64)]


class NotMounted(Pictures):
    def __getitem__(self, index):
        return Path(f"/not/mounted/{index}.jpg").read_bytes()


def folder():
    from torchvision import datasets, transforms

    Path("photos/cats").mkdir(parents=True, exist_ok=True)
    for number in range(64):
        Image.effect_noise((64, 64), 90).save(f"photos/cats/{number}.jpg")
    damaged = Path("photos/cats/41.jpg")
    damaged.write_bytes(damaged.read_bytes()[:900])
    return datasets.ImageFolder("photos", transforms.ToTensor())


class CrashesOnAFile:
    def __init__(self):
        self.root, self.names = Path("clips"), [f"{n}.wav" for n in range(64)]
        self.root.mkdir(exist_ok=True)
        for name in self.names:
            (self.root / name).touch()

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        if index == 41:
            os._exit(3)
        return image(), 0


def crashing_subset():
    return Subset(CrashesOnAFile(), range(10, 64))


def stream():
    for index in range(640):
        yield torch.full((8,), index / 640), index % 10


def batched_pipeline():
    import webdataset as wds

    return wds.DataPipeline(stream, wds.batched(32))


def web_loader(regroups=False):
    import webdataset as wds

    loader = wds.WebLoader(batched_pipeline(), batch_size=None, num_workers=1)
    return loader.unbatched().batched(20) if regroups else loader


class Prefetcher:
    def __init__(self):
        self.loader = DataLoader(plain(), 4)

    def __iter__(self):
        return iter(self.loader)


def number_in_place(samples):
    for place, sample in enumerate(samples):
        sample["place"] += place  # as Ultralytics' collate does
    return default_collate(samples)


class Numbered:
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return {"place": torch.zeros(1).long()}


def step_by_place(model, batch):
    assert batch["place"].flatten().tolist() == list(range(len(batch["place"])))
    return sum(parameter.sum() for parameter in model.parameters())


class Arrays:
    """Its transform is called by keyword, as albumentations' are."""

    def __init__(self, transforms=None):
        self.transforms = transforms

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        pixels = np.zeros((40 + index % 3, 48, 3), np.uint8)
        if self.transforms:
            pixels = self.transforms(image=pixels)["image"]
        return {"image": pixels, "target": index % 4}


class NeedsAugmentations(Arrays):
    def __init__(self, augmentations):
        self.transforms = lambda **named: augmentations(**named)


class PicturesByKeyword(Pictures):
    def __getitem__(self, index):
        picture = Image.new("RGB", (40 + index % 9, 48))
        if self.transform:
            picture = self.transform(image=np.array(picture))["image"]
        return picture, index % 4


def arrays():
    return list(map(Arrays().__getitem__, range(COUNT)))


def decoded_tensors():
    return [(torch.zeros(3, 40 + n % 3, 48, dtype=torch.uint8), n % 4) for n in range(COUNT)]


def array_masks():
    sizes = [(40 + n % 3, 48) for n in range(COUNT)]
    return [
        (np.zeros((*size, 3), np.float32), np.arange(size[0] * 48).reshape(size) % 3)
        for size in sizes
    ]


def crop_by_keyword(*, image):
    return {"image": image[:32, :32].transpose(2, 0, 1).astype("float32")}
