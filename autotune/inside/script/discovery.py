"""Finding a script's training loader: the one whose batches are followed by backward()."""

import sys
import threading
import time
from collections import Counter
from typing import Any

import torch

from autotune.core.errors import UsageError
from autotune.inside.guest.applying import candidate, take_in_edits
from autotune.inside.hooks.batch_references import BatchReferences
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LoaderState, Match, Step
from autotune.inside.hooks.look_alikes import StandIn
from autotune.inside.hooks.patches import new_iterator
from autotune.inside.hooks.settings import Iterate, TorchLoader
from autotune.inside.loader.samplers import never_ends
from autotune.inside.script.unseen_steps import unseen_steps
from autotune.wire.applying import LoaderMark
from autotune.wire.frames import frames_of, is_at, user_location
from autotune.wire.replies import ScriptFacts
from autotune.wire.script_epochs import Kept

_STEPS_WATCHED = 3
_MAX_FETCHED_AHEAD = 1  # beyond this, an iteration that ends before any step was not for training
_MAX_DROPPED_BY_CHANCE = 2  # as by a look at the data, or a copy to the device
_MIN_UNFED_STEPS, _UNFED_S = 3, 5.0
_MAX_PASSES_WITHOUT_STEPS, _LONGEST_PASS_S = 4, 1800.0  # as for statistics of the data
_MANY_BATCHES = 100  # times those of a step
_UNFED_WITH_A_LOADER_S = 30.0  # the steps may be a warm-up, or a search for a batch size


class Discovery:
    """Reads the ledger during a script's first steps. ``stated`` is the value of --loader."""

    def __init__(self, stated: str | None, hang_timeout_s: float | None) -> None:
        self._stated, self._least_wait_s = stated, hang_timeout_s or 0.0
        self._first_batch_at: dict[LoaderMark, float] = {}  # since the last step
        self._steps: list[Counter[LoaderMark]] = []
        self.device = "cpu"  # of the loss
        self._latest: dict[LoaderMark, tuple[LoaderState, TorchLoader, Iterate]] = {}
        self._earlier: dict[LoaderMark, int] = {}  # iterations, up to the last not trained on
        self._unfed_steps, self._unfed_since = 0, 0.0
        self._loops: dict[LoaderMark, str | None] = {}
        self._has_saved_state: dict[LoaderMark, bool] = {}
        self._before_first_step: dict[LoaderMark, BatchReferences] = {}
        self._at_first_step: dict[LoaderMark, Kept] = {}
        self.has_loader = self.has_inner_loader = False

    def began(self, own: Iterate, loader: TorchLoader, state: LoaderState) -> None:
        mark, before = state.mark, self._latest.get(state.mark)
        if not self._steps and before and before[0].copies != state.copies:
            # That was only a look, before a framework copied the loader.
            self._earlier[mark] = follower.ledger.iterations[mark] - 1
        self._latest[mark] = state, loader, own
        self._loops[mark] = user_location(frames_of(sys._getframe()))
        self._has_saved_state[mark] = bool(vars(loader).get("next_iter_state"))
        if not self._steps:
            self._before_first_step[mark] = BatchReferences()

    def delivered(self, mark: LoaderMark, batch: Any) -> None:
        """Raise UsageError if batches keep coming, and it is not known whether they train."""
        is_main = threading.current_thread() is threading.main_thread()  # others skip nothing
        if is_main and not self._steps:
            self._before_first_step[mark].add(batch)
        per_step = max((step[mark] for step in self._steps), default=0)
        is_trained_on_or_unknown = per_step or not self._steps
        if torch.is_grad_enabled() and is_trained_on_or_unknown and not unseen_steps.loader:
            self._require_steps(mark, per_step)

    def _require_steps(self, mark: LoaderMark, per_step: int) -> None:
        """Steps that stop while the batches go on were recorded, and are now replayed."""
        now, location = time.monotonic(), self._latest[mark][0].site.location
        waited_s = now - self._first_batch_at.setdefault(mark, now)
        if waited_s < max(self._least_wait_s, _UNFED_S):
            return
        is_epoch_after_epoch = follower.ledger.iterations[mark] > _MAX_PASSES_WITHOUT_STEPS
        are_many = follower.ledger.waiting[mark] > _MANY_BATCHES * max(1, per_step)
        is_stated = bool(self._stated and is_at(location, self._stated))
        is_overdue = is_epoch_after_epoch or waited_s > _UNFED_WITH_A_LOADER_S
        if (self._unfed_steps and (are_many or is_epoch_after_epoch)) or (is_stated and is_overdue):
            unseen_steps.loader, self._earlier[mark], self._steps = mark, 0, []
            self._before_first_step[mark] = BatchReferences()
            follower.ledger.waiting.clear()
        elif is_epoch_after_epoch or waited_s > max(self._least_wait_s, _LONGEST_PASS_S):
            raise UsageError(
                f"The script reads the loader at {location}, and no backward pass follows.",
                f"If it does train on those batches, pass --loader {location}. If it only prepares "
                "them, read them under torch.no_grad(), or give a --hang-timeout that outlasts it.",
            )

    def ended(self, mark: LoaderMark) -> None:
        if not self._steps and follower.ledger.waiting[mark] > _MAX_FETCHED_AHEAD:
            self._earlier[mark] = follower.ledger.iterations[mark]

    def stepped(self, step: Step) -> None:
        for mark in () if self._steps else step.batches:
            self._at_first_step[mark] = self._before_first_step[mark].now()
            if self._earlier.get(mark) == follower.ledger.iterations[mark]:  # only fetched ahead
                self._earlier[mark] -= 1
        if step.batches and len(self._steps) < _STEPS_WATCHED:
            self._steps.append(step.batches)
        tensors = step.tensors
        first = tensors if isinstance(tensors, torch.Tensor) else next(iter(tensors), None)
        self.device = str(getattr(first, "device", None) or self.device)
        if step.batches or not self._unfed_steps:
            self._unfed_steps, self._unfed_since = 0, time.monotonic()
        self._unfed_steps += 1
        self._first_batch_at.clear()

    @property
    def is_unfed(self) -> bool:
        """Whether it is clear that no loader feeds the steps."""
        wait_s = max(self._least_wait_s, _UNFED_WITH_A_LOADER_S if self.has_loader else _UNFED_S)
        is_late = time.monotonic() - self._unfed_since >= wait_s
        return self._unfed_steps >= _MIN_UNFED_STEPS and is_late

    def found(self, has_ended: bool) -> tuple[ScriptFacts, TorchLoader] | None:
        """Describe the loader to tune, once that is clear."""
        if not self._steps or (len(self._steps) < _STEPS_WATCHED and not has_ended):
            return None
        later = self._steps[1:] or self._steps  # a sanity check may run before the first step
        per_step = {mark: max(step[mark] for step in later) for step in later for mark in step}
        trained_on = [self._latest[mark][0] for mark in per_step]
        state, loader, own = self._latest[self._chosen(trained_on).mark]
        self._latest = {}  # so that the script can drop its loaders
        take_in_edits(loader, state)
        facts = ScriptFacts(
            location=state.site.location,
            mark=state.mark,
            loader_key=state.key,
            device=self.device,
            batches_per_step=per_step[state.mark],
            iterated_at=self._loops[state.mark],
            skipped_batches=self._skipped(state.mark, per_step[state.mark]),
            has_saved_state=self._has_saved_state[state.mark],
            earlier_iterations=self._earlier.get(state.mark, 0),
            also_trained_on=tuple(other.key for other in trained_on if other is not state),
            never_ends=never_ends(loader) and not isinstance(loader, StandIn),
            makes_own_iterators=own is new_iterator or isinstance(loader, StandIn),
            has_inner_loader=self.has_inner_loader and not state.own.num_workers,
            compiles=_has_compiled(),
            under_run=candidate(loader, state) if state.is_tuned else None,
            batches_are_steps=unseen_steps.loader == state.mark,
        )
        return facts, loader

    def _skipped(self, mark: LoaderMark, per_step: int) -> int:
        """Batches that it has only fetched ahead are still alive at its first step."""
        seen = self._at_first_step.get(mark, Kept())
        dropped = seen.delivered - max(seen.batches, per_step)
        return seen.delivered - per_step if dropped > _MAX_DROPPED_BY_CHANCE else 0

    def _chosen(self, trained_on: list[LoaderState]) -> LoaderState:
        """Prefer the loader that `run` is sure of. Any others are tuned later."""
        stated, places = self._stated, ", ".join(one.site.location for one in trained_on)
        fitting = [one for one in trained_on if not stated or is_at(one.site.location, stated)]
        if not fitting:
            message = f"No training loader is built at {stated}."
            raise UsageError(message, f"Give --loader one of: {places}.")
        recognised = [one for one in fitting if one.match is Match.SURE]
        return (recognised or fitting)[0]


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))
