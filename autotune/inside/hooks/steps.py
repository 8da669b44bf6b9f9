"""Noticing a script's steps: its backward passes, and the replays of a CUDA graph that has one."""

from collections.abc import Callable
from typing import Any

import torch

from autotune.inside.hooks.by_identity import ByIdentity
from autotune.inside.patching import around, when_imported


class StepHooks:
    """``on_step`` gets the tensors from which an outermost backward pass has run."""

    def __init__(self, on_begin: Callable[[], None], on_step: Callable[[Any], None]) -> None:
        self._on_begin, self._on_step = on_begin, on_step
        # Reentrant checkpointing calls backward() within backward(), on a GPU from another thread.
        self._running: list[None] = []  # the calls of all threads
        self._capturing: object | None = None
        self._captured_passes = ByIdentity[list[Any]]()  # of each graph, as their devices

    def install(self) -> None:
        around(torch.autograd, "backward", self._backward)
        around(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
        around(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        around(torch.cuda.CUDAGraph, "replay", self._replay)
        when_imported("torch._dynamo", self._keep_from_compiler)

    def _keep_from_compiler(self, dynamo: Any) -> None:
        """It would compile our hooks with the step, and they would count nothing."""
        dynamo.trace_rules.add("autotune.inside")
        self._on_begin = dynamo.disable(self._on_begin)
        self._on_step = dynamo.disable(self._on_step)

    def _backward(
        self, own: Callable[..., None], tensors: Any, *arguments: Any, **keywords: Any
    ) -> None:
        if self._running or torch.compiler.is_compiling():
            own(tensors, *arguments, **keywords)
            return
        # A capture runs nothing, and any CUDA call of ours would become part of the graph.
        passes = self._captured_passes.get(self._capturing)
        if passes is None:
            self._on_begin()
        self._running.append(None)
        try:
            own(tensors, *arguments, **keywords)
        finally:
            self._running.pop()
        if passes is None:
            self._on_step(tensors)
        else:  # the loss is not kept, so that the graph uses its memory as it would without us
            first = tensors[0] if isinstance(tensors, list | tuple) else tensors
            passes.append(getattr(first, "device", None))

    def _begin_capture(
        self, own: Callable[..., None], graph: object, /, *arguments: Any, **keywords: Any
    ) -> None:
        own(graph, *arguments, **keywords)
        self._capturing, self._captured_passes[graph] = graph, []

    def _end_capture(self, own: Callable[..., None], graph: object) -> None:
        self._capturing = None
        own(graph)

    def _replay(self, own: Callable[..., None], graph: object) -> None:
        own(graph)
        for device in self._captured_passes.get(graph) or ():
            self._on_begin()
            self._on_step(torch.empty(0, device=device))
