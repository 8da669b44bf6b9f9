"""Thread pools in workers: when to suspect them, how to cap them, and whether that helped."""

from __future__ import annotations

from autotune.decide.rates import Estimate, is_slower
from autotune.records import Finding
from autotune.settings import Settings
from autotune.units import format_rate

_BUSY_POOL_SHARE = 0.15
_WORTHWHILE_LOSS = 0.05


def pools_are_busy(settings: Settings, pool_cpu_share: float) -> bool:
    return settings.num_workers > 0 and pool_cpu_share > _BUSY_POOL_SHARE


def capped(settings: Settings, trains_on_many_cores: bool) -> Settings:
    """torch's own pool obeys the OpenMP and MKL variables, so a step that needs it keeps them."""
    names = ["OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"]
    if not trains_on_many_cores:
        names += ["OMP_NUM_THREADS", "MKL_NUM_THREADS"]
    return settings.with_env(dict(settings.env) | dict.fromkeys(names, "1"))


def oversubscription(free: Estimate, under_cap: Estimate, cure: Settings) -> Finding | None:
    if not is_slower(free, under_cap, _WORTHWHILE_LOSS):
        return None
    variables = ", ".join(f"{name}={value}" for name, value in cure.env)
    return Finding(
        code="oversubscription",
        severity="warning",
        message=f"Thread pools in the workers fight over cores: {format_rate(free.samples_per_s)} "
        f"samples/s, against {format_rate(under_cap.samples_per_s)} with one thread each.",
        remedy=f"Set {variables} before NumPy is imported, as config.apply_env() does with `env`.",
    )
