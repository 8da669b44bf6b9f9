"""What the policies of a script's trials share: the link, the end, and a framework's Trainer."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import pickle
import re
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed

from autotune.core.errors import UsageError
from autotune.core.job import Job
from autotune.frameworks import huggingface, lightning
from autotune.inside.batches import shallow_copy
from autotune.inside.driver.optimizers import optimizers
from autotune.inside.guest.applying import apply_and_read_back
from autotune.inside.hooks.follower import Policy, follower
from autotune.inside.hooks.ledger import LoaderState
from autotune.inside.hooks.other_work import is_distributed, is_other_program
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.tracer import ReadWrapper
from autotune.inside.hooks.workers import deaths
from autotune.inside.link import Link
from autotune.inside.loader.base import END
from autotune.inside.patching import around, when_imported
from autotune.inside.script.data_parallel import ParallelWatch
from autotune.inside.script.unseen_steps import unseen_steps
from autotune.wire.applying import Sought
from autotune.wire.frames import Raised, describe, frames_of, running_frames
from autotune.wire.heartbeat import Phase
from autotune.wire.messages import BEGAN_FILE, LAUNCH_VARIABLE, Launch
from autotune.wire.replies import RankError, ScriptFacts

_STEP_CODE = re.compile(r"torch[/\\](optim|autograd|amp|nn.modules.module\.py)")


class ScriptPolicy(Policy, ABC):
    def __init__(self, launch: Launch) -> None:
        self._launch, self.job = launch, Job(**launch.job)
        self.sought = launch.briefing.sought or Sought(location=self.job.loader)
        self.link: Link | None = None
        self._links: list[Link] = []  # an earlier one stays open, or the rank would seem dead
        self._rank = 0
        self.is_first_on_node, self.ranks_on_node = True, 1
        self.is_past_backward = False  # since the last training batch
        self.parallel = ParallelWatch(follower.begin_backward)
        self._to_skip = launch.briefing.facts.skipped_batches if launch.briefing.facts else 0
        self._skipped_batch: Any = END
        if (facts := launch.briefing.facts) and facts.batches_are_steps:
            unseen_steps.loader = facts.mark
        self._exit: BaseException | Raised | None = None

    @classmethod
    def install(cls) -> None:
        """The start-up hook calls this once the script has imported torch."""
        launch: Launch = pickle.loads(Path(os.environ[LAUNCH_VARIABLE]).read_bytes())
        _build_without_uploads()
        if not is_other_program():
            optimizers.install()
            policy = cls(launch)
            follower.install(policy, policy.sought)

    @abstractmethod
    def on_error(self, error: BaseException) -> object:
        """Return the last message, for a script that has raised."""

    @abstractmethod
    def on_end(self) -> object:
        """Return the last message, for a script that has ended by itself."""

    def on_connect(self, link: Link) -> None:
        """Set up what each rank needs for itself."""

    def connect(self) -> Link:
        """Return this process's link. A rank that the script has forked makes its own."""
        rank, on_node = self._place()
        is_new_process = self.link is None or self.link.pid != os.getpid()
        # A script may look at a batch before its ranks have joined.
        if (
            self.link
            and not is_new_process
            and self.ranks_on_node >= on_node
            and self._rank >= rank
        ):
            return self.link
        with contextlib.suppress(FileExistsError):
            (self._launch.folder / BEGAN_FILE).touch(exist_ok=False)
        self._links.append(link := Link(self._launch.folder, rank, on_node))
        self.link, self._rank = link, rank
        self.is_first_on_node, self.ranks_on_node = not rank % on_node, on_node
        follower.ledger.shown = link.heartbeats.instructions
        if is_new_process:
            deaths.install()
            sys.excepthook = self._report_exception
            around(sys, "exit", self._note_exit)
            atexit.register(self._report_end)
            # A rank that multiprocessing started runs no atexit handler.
            multiprocessing.util.Finalize(None, self._report_end, exitpriority=100)
        self.on_connect(link)
        return link

    def _place(self) -> tuple[int, int]:
        """Return this process's rank, and how many ranks the node has."""
        if not is_distributed():
            return 0, 1
        ranks = distributed.get_world_size()
        on_node = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or ranks // self.job.nnodes
        return distributed.get_rank(), max(1, min(ranks // self.job.nnodes, on_node))

    def apply_if_other(self, loader: TorchLoader, state: LoaderState) -> None:
        """Give one of the other loaders its settings, as `run` does."""
        if state.other is not None and not state.is_tuned and state.iterations == 1:
            apply_and_read_back(self.sought.others[state.other].wishes, loader, state)

    def offer_for_skipping(self, batch: Any) -> None:
        """A script that resumes gets its first batch again and again, for those that it skips."""
        if self._to_skip:
            self._skipped_batch = shallow_copy(batch)

    def batch_to_skip(self) -> Any:
        """Return END unless the script is skipping."""
        batch = self._skipped_batch
        if batch is not END:
            self._to_skip -= 1
            self._skipped_batch = batch if self._to_skip else END
        return shallow_copy(batch)

    def _note_exit(self, own: Callable[[Any], NoReturn], status: Any = None) -> NoReturn:
        """Hydra and mp.spawn catch an error, and exit while they handle it."""
        if status not in (None, 0) and threading.current_thread() is threading.main_thread():
            frames = frames_of(sys._getframe(1))
            self._exit = sys.exc_info()[1] or Raised(f"SystemExit: {status}", frames)
        own(status)

    def _report_exception(self, kind: Any, error: BaseException, trace: Any) -> None:
        deaths.are_held = True
        sys.__excepthook__(kind, error, trace)
        self._report_error(error)

    def _report_error(self, error: BaseException) -> NoReturn:
        message = self.on_error(error)
        if isinstance(message, RankError) and message.phase in (Phase.WARMING, Phase.STEPPING):
            in_step_code = any(_STEP_CODE.search(frame.file) for frame in describe(error).frames)
            if self.is_past_backward and not in_step_code:
                message = replace(message, phase=Phase.BETWEEN)
        self.end(message)

    def _report_end(self) -> None:
        if not (self.link and self.link.pid == os.getpid()):
            return
        deaths.are_held = True
        if isinstance(self._exit, BaseException):
            self._report_error(self._exit)
        if self._exit:
            self.end(RankError(self.link.heartbeats.rank, self._exit, Phase.BETWEEN))
        self.end(self.on_end())

    @contextlib.contextmanager
    def ending_if_refused(self) -> Iterator[None]:
        """Keep a UsageError of ours from the script, which might catch it."""
        try:
            yield
        except UsageError as error:
            self.end(error.as_reply())

    def end(self, message: object) -> NoReturn:
        """Send a last message, and wait for the supervisor to end the process."""
        deaths.are_held = True
        link = self.connect()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        link.heartbeat.phase = Phase.IDLE
        link.send(message)
        link.receive()
        os._exit(1)


def own_device(facts: ScriptFacts) -> str:
    """The facts name the first rank's device. Each rank has its model on a card of its own."""
    kind, _, index = facts.device.partition(":")
    if not (index and is_distributed()):
        return facts.device
    held = (n for n in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(n))
    fullest = max(held, key=torch.cuda.memory_reserved, default=None) if kind == "cuda" else None
    return kind if fullest is None else f"{kind}:{fullest}"


def has_training_begun(facts: ScriptFacts) -> bool:
    """A script may first iterate its training loader for something else, such as statistics."""
    return follower.ledger.iterations[facts.mark] > facts.earlier_iterations


class InnerLoaders(ReadWrapper):
    """Has the follower take any loader that a dataset iterates in the trainer for an inner one."""

    def fetch(self, own: Callable[[], Any]) -> Any:
        with follower.reading():
            return own()


class ScriptIterator:
    """What a script gets from ``iter(loader)``. It looks like torch's own iterator."""

    def __init__(
        self, get_next: Callable[[Any], Any], loader: TorchLoader, state: LoaderState
    ) -> None:
        self._get_next, self.loader, self.state = get_next, loader, state
        self.row = follower.ledger.row(state)
        self.own: Iterator[Any] | None = None
        self._has_delivered = False

    def __iter__(self) -> ScriptIterator:
        return self

    def __next__(self) -> Any:
        if not self.state.is_inner:
            unseen_steps.before_batch(self.state.mark, is_first=not self._has_delivered)
        self._has_delivered = True
        try:
            batch = self._get_next(self)
        except StopIteration:
            follower.ledger.end_iteration(self.state.mark)
            raise
        follower.ledger.add_batch(self.state.mark, self.row)
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("own"), name)


def running_trainers() -> Iterator[Any]:
    for frame in running_frames():
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if any("Trainer" in kind.__name__ for kind in type(owner).__mro__):
            yield owner


def _build_without_uploads() -> None:
    """A Trainer creates its repository on the Hub in its constructor."""

    def init(own: Callable[..., None], trainer: Any, /, *arguments: Any, **keywords: Any) -> None:
        for one in (*arguments, *keywords.values()):
            huggingface.stop_uploads(one)
        own(trainer, *arguments, **keywords)

    when_imported(huggingface.TRAINER_MODULE, lambda found: around(found.Trainer, "__init__", init))


def stop_uploads() -> None:
    """Call this at each iter(loader): the script may switch them on after the constructor."""
    for trainer in running_trainers():
        huggingface.stop_uploads(getattr(trainer, "args", None))


def hasten(batches: int, saves: bool) -> None:
    """Bring a validation, and perhaps a checkpoint, into each epoch of this many batches."""
    for trainer in running_trainers():
        huggingface.hasten(trainer, batches, saves)
        lightning.hasten(trainer, batches, saves)


def bring_evaluation_forward() -> bool:
    return any(map(huggingface.evaluate_each_epoch, running_trainers()))


def validation_interval() -> int | None:
    """Return a Trainer's batches between two validations, or 0 if it goes by the epoch."""
    frameworks = (huggingface, lightning)
    found = (one.validation_interval(t) for t in running_trainers() for one in frameworks)
    return next((one for one in found if one is not None), None)
