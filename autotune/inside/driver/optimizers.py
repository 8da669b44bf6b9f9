"""Whether this process has an optimizer, and how many batches make one of its steps."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from autotune.inside.patching import around
from autotune.wire.frames import frames_of, user_location
from autotune.wire.replies import ScriptFacts

_ENOUGH_STEPS, _WATCHED_WEIGHTS = 4, 8
_BUDGET_SHARE, _MAX_WAIT_S = 0.25, 30.0


class OptimizerWatch:
    def __init__(self) -> None:
        self.exists = self.has_stepped = self._is_installed = False
        self.stepped_at: str | None = None
        self._latest: weakref.ref[Optimizer] | None = None
        self._batches = self._passes = self._passes_since_step = 0
        self._passes_by_step: list[int] = []

    def install(self) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        around(Optimizer, "__init__", self._built)
        around(torch.amp.GradScaler, "step", self._scaled_step)
        register_optimizer_step_post_hook(self._stepped)

    def _built(
        self, own: Callable[..., None], optimizer: Optimizer, /, *arguments: Any, **keywords: Any
    ) -> None:
        own(optimizer, *arguments, **keywords)
        self.exists, self._latest = True, weakref.ref(optimizer)

    def _some_weights(self) -> list[torch.Tensor]:
        optimizer = self._latest and self._latest()
        return list(optimizer.param_groups[0]["params"][:_WATCHED_WEIGHTS]) if optimizer else []

    def weights_version(self) -> int | None:
        """Return a number that changes when the latest optimizer's weights do."""
        weights = self._some_weights()
        return sum(one._version for one in weights) if weights else None

    def weights_device(self) -> torch.device | None:
        return next((one.device for one in self._some_weights()), None)

    @staticmethod
    def wait_s(budget_s: float | None) -> float:
        """Return how long a step is waited for, under a budget that the user may have stated."""
        return _BUDGET_SHARE * budget_s if budget_s else _MAX_WAIT_S

    def counted_in(self, facts: ScriptFacts) -> ScriptFacts:
        return replace(facts, accumulation=self.accumulation, optimizer_at=self.stepped_at)

    def _scaled_step(self, own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """A step that the scaler skips has still used up its batches."""
        self._end_accumulation()
        return own(*arguments, **keywords)

    def _stepped(self, *_: object) -> None:
        self.has_stepped = True
        self._end_accumulation()

    def _end_accumulation(self) -> None:
        if self._passes_since_step and len(self._passes_by_step) < _ENOUGH_STEPS:
            self._passes_by_step.append(self._passes_since_step)
            if not torch.compiler.is_compiling():
                self.stepped_at = user_location(frames_of(sys._getframe()))
        self._passes_since_step = 0

    def add_backward(self, batches: int) -> None:
        """``batches`` were fetched since the last one."""
        self._batches, self._passes = self._batches + batches, self._passes + 1
        self._passes_since_step += 1

    def _batches_by_step(self) -> list[int]:
        """A batch may get several backward passes, as in a GAN."""
        for_a_batch = max(1, round(self._passes / max(1, self._batches)))
        return [max(1, round(passes / for_a_batch)) for passes in self._passes_by_step]

    @property
    def is_counted(self) -> bool:
        """The first step may come early, as under `if step % 4 == 0`."""
        counts = self._batches_by_step()
        has_repeated = len(counts) > 1 and counts[-1] == counts[-2]
        return not self.exists or has_repeated or len(counts) == _ENOUGH_STEPS

    @property
    def accumulation(self) -> int | None:
        """None while no step shows it. The last step of an epoch may have fewer batches."""
        counts = self._batches_by_step()
        if not self.exists:
            return 1
        if not counts or (counts == [1] and self._passes_since_step > 1):
            return None
        return counts[-1] if counts[-2:] == counts[-1:] * 2 else max(counts)


optimizers = OptimizerWatch()
