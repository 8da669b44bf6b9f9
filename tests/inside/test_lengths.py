"""Measuring and stretching samples, and finding the longest in real datasets."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from running import dltune, write_config
from torch.nn.utils.rnn import pad_sequence

from autotune.inside import lengths
from autotune.inside.checks.length_columns import _best_column, _largest, _read_longest
from autotune.inside.loader.trial_tracer import _Lengths

Pair = namedtuple("Pair", "wave label")
SIZES = np.random.default_rng(0).integers(10, 500, 64).tolist()


@dataclass(frozen=True)
class Clip:
    frames: torch.Tensor


@pytest.mark.parametrize(
    ("sample", "axis"),
    [
        ((torch.ones(80, 5), 3), "[0]:1"),
        ({"input_ids": [1, 2, 3], "label": 0}, "['input_ids']:0"),
        ({"text": "a b"}, "['text']:0"),
        (Pair(np.ones(5), 3), "[0]:0"),
        ([Clip(torch.ones(5, 2))], "[0].frames:0"),
    ],
)
def test_a_sample_is_stretched_along_one_axis_and_is_itself_left_alone(sample, axis):
    before = lengths.of_sample(sample)

    longer = lengths.stretched(sample, {axis: 12})

    assert type(longer) is type(sample)
    assert lengths.of_sample(longer) == before | {axis: 12}
    assert lengths.of_sample(sample) == before


class Holder:
    def __init__(self, **attributes):
        self.labels, self.ids = [n % 10 for n in range(64)], np.arange(64)
        vars(self).update(attributes)

    def __len__(self):
        return 64


@pytest.mark.parametrize(
    ("dataset", "name"),
    [
        (Holder(frames=torch.tensor(SIZES)), "dataset.frames"),
        (Holder(tokens=[[0] * n for n in SIZES]), "dataset.tokens"),
        (Holder(rows=[{"path": "a", "seconds": n / 100} for n in SIZES]), "dataset.rows"),
        (Holder(index=Holder(table={"n": SIZES})), "dataset.index.table['n']"),
        (torch.utils.data.Subset(Holder(frames=SIZES[::-1]), range(63, -1, -1)), "dataset.frames"),
        (Holder(), None),
    ],
)
def test_only_a_list_that_ranks_the_samples_by_length_is_taken_for_their_lengths(dataset, name):
    seen = lengths.tabulate([{":0": size} for size in SIZES[:32]], range(32))

    found = _best_column(dataset, 64, seen)

    assert (found and found[0]) == name
    assert not found or max(range(64), key=found[1]) == np.argmax(SIZES)


@pytest.mark.parametrize(("spread", "is_proof"), [(0.3, True), (0.001, False)])
def test_a_list_is_proof_only_if_it_spreads_wider_than_its_errors(spread, is_proof):
    rng = np.random.default_rng(1)
    column = np.sort(rng.lognormal(6, spread, 100_000))[::-1]
    true = (column * rng.lognormal(0, 0.05, len(column))).astype(int)
    seen = {-1: {":0": 100}, -2: {":0": 200}}

    found = _read_longest(dict(enumerate(column[:1000])), lambda n: np.ones(true[n]), seen)

    assert found == is_proof


def test_a_check_fails_a_batch_size_that_the_longest_of_many_samples_would_end(tmp_path):
    job = {"model": "full_size:SpeechModel", "collate": "full_size:pad", "epochs": 4}
    job |= {"args": {"size": 280_000}, "steps_per_epoch": 10}
    write_config(tmp_path, "full_size:Utterances", job, batch_size=56)

    result = dltune(tmp_path, "check", "--json")

    (finding,) = result.errors
    assert finding["code"] == "device-memory"
    assert "length 2,000 (the longest, going by dataset.frames)" in finding["message"]


@pytest.mark.parametrize("column", ["input_ids", "text"])
def test_a_hugging_face_datasets_lengths_come_from_its_table(column):
    datasets = pytest.importorskip("datasets")
    sizes = [*SIZES * 40, 9000, *SIZES]
    rows = [[1] * size if column == "input_ids" else "a" * size for size in sizes]
    whole = datasets.Dataset.from_dict({"id": range(len(rows)), column: rows})
    dataset = whole.shuffle(seed=0)
    seen = lengths.of_samples([dataset[n] for n in range(32)], range(32))

    name, found = _best_column(dataset, len(dataset), seen)

    longest = next(iter(_largest(found, range(len(dataset)), None)))
    assert name == f"dataset[{column!r}]" and len(dataset[longest][column]) == 9000


@pytest.mark.parametrize(
    ("long_row", "is_known", "noted"),
    [(1, False, 32), (17, False, 24), (17, True, 32), (None, False, 0), (None, True, 32)],
)
def test_the_longest_row_is_noted_wherever_it_is_among_batches_of_one_shape(
    long_row, is_known, noted
):
    rows, notes = [torch.ones(400 if n == long_row else 13 + n % 4) for n in range(32)], []
    instructions = SimpleNamespace(notes_lengths=True, shapes_vary=is_known)
    heartbeats = SimpleNamespace(instructions=instructions)
    noting = _Lengths(SimpleNamespace(heartbeats=heartbeats, indices=None, note=notes.append))

    noting.begin_epoch()
    for start in range(0, 32, 8):
        noting.collate(pad_sequence, rows[start : start + 8])

    found = [length for note in notes for length in note.by_axis[":0"]]
    assert len(found) == noted and (400 in found) == (long_row is not None)
