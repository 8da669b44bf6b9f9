"""Following DistributedDataParallel: which ranks step together, how often, and on what."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from autotune.inside import batches
from autotune.inside.patching import around
from autotune.wire.delivery import DataParallel


class ParallelWatch:
    """``on_begin`` is called as a step begins, since its forward pass may already wait."""

    def __init__(self, on_begin: Callable[[], None]) -> None:
        self.seen: DataParallel | None = None
        self.synced_steps, self._on_begin = 0, on_begin
        around(DistributedDataParallel, "forward", self._forward)

    def _forward(
        self, own: Callable[..., Any], model: Any, /, *inputs: Any, **keywords: Any
    ) -> Any:
        if torch.is_grad_enabled() and model.training and not torch.compiler.is_compiling():
            self._on_begin()
            self.synced_steps += model.require_backward_grad_sync
            self.seen = self.seen or _described(model, (*inputs, *keywords.values()))
        return own(model, *inputs, **keywords)


def _described(model: Any, inputs: tuple[Any, ...]) -> DataParallel:
    first = next(iter(batches.tensors(inputs)), None)
    return DataParallel(
        ranks=tuple(distributed.get_process_group_ranks(model.process_group)),
        joins=model._join_config.enable,
        first_input=batches.fingerprint(first),
        first_input_samples=batches.leading_size(first),
    )
