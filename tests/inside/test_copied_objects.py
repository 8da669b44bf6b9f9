"""What a forked worker may copy of a dataset."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from autotune.inside.loader.copied_objects import copied_bytes


@pytest.mark.parametrize(
    ("rows", "mib"),
    [
        ([{"file": f"{n}.jpg", "box": [n + 0.5] * 4} for n in range(20_000)], (5, 10)),
        (np.array([f"{n}.jpg" for n in range(100_000)], dtype=object), (4, 8)),
        (np.zeros((1000, 10_000)), (0, 0.1)),
        ([torch.zeros(100_000) for _ in range(100)], (0, 1)),
    ],
    ids=["dicts", "texts", "an array", "large tensors"],
)
def test_a_worker_copies_python_objects_and_not_arrays(rows, mib):
    dataset = torch.utils.data.Subset(SimpleNamespace(rows=rows), range(4))

    assert mib[0] <= copied_bytes(dataset) / 2**20 <= mib[1]
