"""mmengine: the keys of its config, which take torch's names."""

from collections.abc import Iterable, Iterator
from typing import Any

from autotune.wire.settings import Handle

OVERRIDE_FLAG = "--cfg-options"  # in the tools/train.py of OpenMMLab's projects
_KNOBS = ("batch_size", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor")
_LOADER_NAMES = {
    name: f"train_dataloader.{name}" for name in (*_KNOBS, "multiprocessing_context", "drop_last")
}
SETTING_NAMES = _LOADER_NAMES | {"gradient_accumulation": "optim_wrapper.accumulative_counts"}


def name_in_other_loader(loader: str, setting: str) -> str | None:
    return f"val_dataloader.{setting}" if loader == "validation" else None


def handles(running: Iterable[Any], takes_overrides: bool) -> Iterator[Handle]:
    kinds = ((one, kind) for one in running for kind in type(one).__mro__)
    runners = (one for one, kind in kinds if kind.__module__.startswith("mmengine.runner"))
    config = next((one.cfg for one in runners if hasattr(one, "cfg")), None)
    if config is None:
        return
    stated = config.get("train_dataloader") or {}
    place = config.filename or "the Runner's arguments"
    for setting, name in SETTING_NAMES.items() if stated else ():
        known: dict[str, Any] = {"is_stated": stated.get(setting) is not None}
        if takes_overrides:
            yield Handle(setting, "assignment", (name,), after=OVERRIDE_FLAG, **known)
        yield Handle(setting, "code", (name,), place=place, **known)
