"""dltune.adapted.yaml keeps all that the applied file had, and changes only numbers of workers."""

from types import SimpleNamespace

import pytest
from running import SAMPLES

import autotune
from autotune.core.answers import Setup
from autotune.core.config import read_config
from autotune.core.job import Job
from autotune.core.run_plan import WatchPlan
from autotune.monitor.limits import read_host
from autotune.report.outputs import replace_config
from autotune.watch.adapting.loaders import AdaptedLoader
from autotune.watch.adapting.settled import settled_record
from autotune.wire.adapting import Metered
from autotune.wire.applying import LoaderMark
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings


def loader(number, entry, workers):
    mark = entry.tuned_loader
    mark = LoaderMark.of(mark.model_dump()) if mark else LoaderMark("Rows", (), True)
    use = LoaderUse(f"train.py:{number}", Settings(32).but(num_workers=2), trains=not number)
    found = AdaptedLoader(Metered(number, mark, 2, 1), SimpleNamespace(loaders={number: use}), 8)
    found.controller.set(workers)
    found.told_workers = workers
    return found


def write(path, config, loaders):
    plan = WatchPlan(Setup(Job(command=["python", "t.py"]), read_host(None)), config, "report")
    return replace_config(path, settled_record(plan, loaders))


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_only_the_workers_differ(tmp_path, path):
    config = read_config(path)
    others = [loader(n, one, 21) for n, one in enumerate(config.other_loaders, 1)]

    write(tmp_path / "a.yaml", config, [loader(0, config, 17), *others])

    new = autotune.load(tmp_path / "a.yaml")
    assert new.dataloader == config.dataloader | {"num_workers": 17}
    assert [one.dataloader for one in new.other_loaders] == [
        one.dataloader | {"num_workers": 21} for one in config.other_loaders
    ]
    for name in ("job", "env", "tuned_env", "gradient_accumulation"):
        assert getattr(new, name) == getattr(config, name)
    if config.changed is None:
        assert new.changed is None
    else:
        assert set(new.changed) == {*config.changed, "num_workers"}
    if config.tuned_from is not None:
        assert new.tuned_from == config.tuned_from | {"num_workers": 1}


def test_a_file_that_was_edited_is_kept(tmp_path):
    config, path = read_config(SAMPLES / "adapted.yaml"), tmp_path / "dltune.adapted.yaml"
    assert write(path, config, [loader(0, config, 4)]) is None
    path.write_text(edited := path.read_text() + "# mine\n")

    assert "kept" in write(path, config, [loader(0, config, 5)])
    assert (tmp_path / "dltune.adapted.kept.yaml").read_text() == edited
