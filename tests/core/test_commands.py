import shlex

import pytest

from autotune.core.commands import rewritten, text
from autotune.core.setting_names import Options
from autotune.wire.handles import Handle
from autotune.wire.settings import Settings

WORKERS = Handle("num_workers", "flag", ("-j", "--workers"))
PIN = Handle("pin_memory", "switch", ("--pin",), ("--no-pin",))
ONLY_ON = Handle("pin_memory", "switch", ("--pin",))
HYDRA = Handle("prefetch_factor", "assignment", ("data.prefetch",))
MMENGINE = Handle("prefetch_factor", "assignment", ("loader.prefetch",), after="--cfg-options")


@pytest.mark.parametrize(
    ("handle", "value", "before", "after"),
    [
        (WORKERS, 8, "data", "data -j 8"),
        (WORKERS, 8, "--workers 2 data", "--workers 8 data"),
        (WORKERS, 8, "--workers=2 --val-workers 2", "--workers 8 --val-workers 2"),
        (WORKERS, 8, "-j2 data", "-j 8 data"),
        (WORKERS, None, "-j 2 data", "data"),
        (Handle("batch_size", "flag", ("-b",), scale=4), 8, "", "-b 32"),
        (PIN, False, "--pin data", "--no-pin data"),
        (ONLY_ON, False, "--pin data", "data"),
        (HYDRA, None, "+data.prefetch=2 a=b", "+data.prefetch=null a=b"),
        (MMENGINE, None, "a.py", "a.py --cfg-options loader.prefetch=None"),
        (MMENGINE, 4, "--cfg-options a=b --amp", "--cfg-options loader.prefetch=4 a=b --amp"),
    ],
)
def test_a_command_gets_the_new_value_in_place_of_the_old(handle, value, before, after):
    assert rewritten(shlex.split(before), handle, value) == shlex.split(after)


def test_a_change_is_spelt_as_the_user_would_type_it():
    trainer = Handle("num_workers", "code", ("dataloader_num_workers",), callee="TrainingArguments")
    assert text(trainer, 8, []) == "TrainingArguments(dataloader_num_workers=8)"
    assert text(WORKERS, 8, ["--workers=2"]) == "--workers 8"
    assert text(ONLY_ON, False, []) == "leave out --pin"


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("data.train.num_workers", "num_workers"),
        ("dataloader_persistent_workers", "persistent_workers"),
        ("per_device_train_batch_size", "batch_size"),
        ("pin_mem", "pin_memory"),
        ("preprocessing_num_workers", None),
        ("data.val.num_workers", None),
        ("worker_seeding", None),
    ],
)
def test_options_are_known_by_name(name, setting):
    assert Options(Settings(32)).setting(name) == setting


def test_an_option_counts_only_if_the_loader_got_its_value():
    options = Options(Settings(32), ranks=2)
    assert [options.scale("batch_size", value) for value in (32, 64, 100)] == [1, 2, None]
