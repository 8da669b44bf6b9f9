"""Whether two workers' reads hold the same samples."""

import pytest

from autotune.findings.overlap import overlap
from autotune.wire.delivery import WorkerRead


def read(rows, noise=0):
    samples = tuple({"[0]": row % 997, "[1]": row % 10, "[2]": noise + row} for row in rows)
    return WorkerRead(samples, {}, label_fields=frozenset({"[1]"}))


@pytest.mark.parametrize(("first", "is_same"), [(20, True), (997, False), (500, False)])
def test_equal_inputs_are_the_same_samples_only_with_equal_labels(first, is_same):
    assert overlap(read(range(50)), read(range(first, first + 50), noise=10**6)) == is_same


def test_a_field_that_names_the_worker_hides_no_overlap():
    first, second = (
        WorkerRead(
            tuple({"input": row, "worker": worker} for row in range(50)),
            {},
            label_fields=frozenset({"worker"}),
        )
        for worker in (0, 1)
    )

    assert overlap(first, second)
