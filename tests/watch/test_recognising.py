"""Which of a script's loaders `run` takes for the tuned one, and what that one gets."""

import linecache
import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from textwrap import dedent
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from autotune.inside.guest import applying
from autotune.inside.guest.policy import Guest
from autotune.inside.hooks import marks
from autotune.inside.hooks.follower import Follower
from autotune.wire.applying import Sought, Why, Wishes
from autotune.wire.real_run import RunPlan

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
OWN, TUNED, GUESSED = (8, 0), (16, 1), (8, 1)
WISHES = Wishes({"batch_size": 16, "num_workers": 1})


class Rows(TensorDataset):
    def __init__(self, length=64, **held):
        super().__init__(torch.ones(length))
        vars(self).update(held)


class Uses(Rows):
    def __getitem__(self, index):
        return self.file, self.transforms, self.rng


class Others(Rows):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


class Script:
    """Runs a text in which Loader is followed as under `run`, and use() iterates one."""

    def __init__(self, path, text, sought=None, wishes=WISHES):
        path.write_text(text := dedent(text))
        linecache.clearcache()
        marks._checksums.cache_clear()
        stated = [n for n, line in enumerate(text.splitlines(), 1) if "# stated" in line]
        sought = replace(
            sought or Sought(), location=f"{path.name}:{stated[0]}" if stated else None
        )
        self.follower, self.built, self.applied = Follower(), [], None
        follower, built, script = self.follower, self.built, self

        class Applies(Guest):
            def built(self, loader, state):
                with mock.patch.dict(os.environ):  # in which it announces itself
                    super().built(loader, state)

            def iterate(self, own, loader, state):
                if state.is_tuned:
                    script.applied = applying.apply_and_read_back(wishes, loader, state)

        follower.serve(Applies(RunPlan(wishes, sought)), sought)

        class Loader(DataLoader):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                built.append(self)
                follower.built(self)

        def use(loader):
            follower.iterate(iter, loader)

        names = {"Loader": Loader, "use": use}
        names |= {kind.__name__: kind for kind in (Rows, Uses, Others, Stream)}
        with ThreadPoolExecutor(1) as thread:  # whose stack holds none of this test's calls
            thread.submit(runpy.run_path, str(path), names).result()

    @property
    def settings(self):
        return [(one.batch_size, one.num_workers) for one in self.built]

    def sought(self, number):
        return Sought(self.follower.loaders.get(self.built[number]).mark)


STATED = {
    "in a function that also evaluates": (
        """
        def fit_and_evaluate():
            Loader(Rows(), 8, shuffle=True)
            use(Loader(Rows(), 8))  # stated
        best_val = fit_and_evaluate()
        """,
        [OWN, TUNED],
    ),
    "by a helper, after the other": (
        """
        def make(shuffle):
            return Loader(Rows(), 8, shuffle=shuffle)  # stated
        def get_train_val_loaders():
            return [make(shuffle) for shuffle in (False, True, False)]
        use(get_train_val_loaders()[1])
        """,
        [OWN, TUNED, OWN],
    ),
    "by a helper, where only names differ": (
        """
        def make():
            return Loader(Stream(), 8)  # stated
        val_loader = make()
        loader = make()
        test_loader = make()
        use(loader)
        """,
        [OWN, TUNED, OWN],
    ),
}


@pytest.mark.parametrize("name", STATED)
def test_a_stated_place_wins_over_names(tmp_path, name):
    text, expected = STATED[name]

    assert Script(tmp_path / "train.py", text).settings == expected


MARKED = {
    "one line, validation first": (
        "made = [Loader(Rows(), 8, shuffle=trains) for trains in (False, True)]",
        1,
        [OWN, TUNED],
    ),
    "the same words in two functions": (
        """
        def first():
            return Loader(Rows(), 8, shuffle=True)
        def second():
            return Loader(Rows(), 8, shuffle=True)
        made = first(), second()
        """,
        1,
        [OWN, TUNED],
    ),
    "anew for each epoch, on more data": (
        """
        def make(length):
            return Loader(Rows(length), 8, shuffle=True)
        for epoch in (1, 2):
            use(make(64 * epoch))
            probe = make(16)
        """,
        0,
        [TUNED, OWN, TUNED, OWN],
    ),
}


@pytest.mark.parametrize("name", MARKED)
def test_a_mark_picks_the_loader_that_it_was_taken_from(tmp_path, name):
    text, number, expected = MARKED[name]
    sought = Script(tmp_path / "train.py", text).sought(number)

    assert Script(tmp_path / "train.py", text, sought).settings == expected


LINE = "loader = Loader(Data(), 8, shuffle=True)"
EDITED = LINE.replace("8", "batch_size=8")


@pytest.mark.parametrize(
    ("file", "text", "expected", "from_an_older_file"),
    [
        ("copy.py", f"Data = Rows\n{LINE}", TUNED, TUNED),
        ("train.py", f"Data = Rows\n\n{EDITED}", TUNED, TUNED),
        ("train.py", f"Data = Others\n{LINE}", GUESSED, GUESSED),
        ("train.py", f"Data = Others\n{LINE}  # stated", TUNED, TUNED),
        ("train.py", f"Data = Rows\nval_{EDITED}", OWN, OWN),
        ("finetune.py", f"Data = Rows\n{EDITED}", OWN, GUESSED),
    ],
)
def test_another_script_or_dataset_is_not_known_for_sure(
    tmp_path, file, text, expected, from_an_older_file
):
    sought = Script(tmp_path / "train.py", f"Data = Rows\n{LINE}").sought(0)
    calls = tuple(call.partition(":")[2] for call in sought.mark.built_by)
    older = Sought(replace(sought.mark, built_by=calls), scripts=("train.py",))

    assert Script(tmp_path / file, text, sought).settings == [expected]
    assert Script(tmp_path / file, text, older).settings == [from_an_older_file]


def test_a_library_builds_every_scripts_loader_with_the_same_calls(tmp_path):
    library = tmp_path / "site-packages" / "library.py"
    library.parent.mkdir()
    library.write_text(
        "def fit(make, rows, n=3): return fit(make, rows, n - 1) if n else make(rows, 8)"
    )
    text = f"import runpy\nrunpy.run_path({str(library)!r})['fit'](Loader, Rows())"
    sought = Script(tmp_path / "train.py", text).sought(0)

    assert Script(tmp_path / "train.py", f"{text}  # edited", sought).settings == [TUNED]
    assert Script(tmp_path / "finetune.py", text, sought).settings == [GUESSED]


@pytest.mark.parametrize(
    ("loader", "workers"),
    [
        ("Loader(Rows(), 8)", 1),
        ("Loader(Rows(path=__file__), 8, worker_init_fn=print)", 1),
        ("Loader(Stream(), 8)", 0),
        ("Loader(Rows(file=io.BytesIO()), 8)", 1),
        ("Loader(Uses(file=io.BytesIO()), 8)", 0),
        ("Loader(Subset(Uses(transforms=[Uses(rng=random.Random())]), [0]), 8)", 0),
    ],
)
def test_a_guess_adds_workers_only_where_they_read_the_same(tmp_path, loader, workers):
    text = f"import io, random\nfrom torch.utils.data import Subset\nuse({loader})"

    script = Script(tmp_path / "train.py", text)

    assert script.settings == [(8, workers)]
    assert script.applied.left_out["batch_size"] is Why.UNSURE


@pytest.mark.parametrize(
    ("tuned_from", "workers"), [({}, 3), ({"num_workers": 2}, 3), ({"num_workers": 3}, 1)]
)
def test_a_value_that_the_script_sets_afterwards_is_its_own(tmp_path, tuned_from, workers):
    text = """
        loader = Loader(Rows(), 8, num_workers=2)  # stated
        loader.num_workers = 3
        use(loader)
        """

    script = Script(tmp_path / "train.py", text, wishes=replace(WISHES, tuned_from=tuned_from))

    assert script.settings == [(16, workers)] and script.applied.after.num_workers == workers


@pytest.mark.parametrize(("workers", "expected"), [(0, OWN), (1, TUNED)])
def test_a_loader_that_resumes_has_the_settings_of_its_state(tmp_path, workers, expected):
    text = f"""
        from torchdata.stateful_dataloader import StatefulDataLoader
        saved = StatefulDataLoader(Rows(), 8, num_workers={workers}).state_dict()
        loader = Loader(Rows(), 8)  # stated
        loader.next_iter_state = saved
        use(loader)
        """

    assert Script(tmp_path / "train.py", text).settings == [expected]
