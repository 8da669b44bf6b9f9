"""Giving every launch of a search the variables that the user typed into their file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.core.answers import Answer
from autotune.core.job import Job
from autotune.launch.runner import ProcessRunner
from autotune.wire.requests import ReplyT, Request
from autotune.wire.settings import Settings


class RunnerWithEnv(ProcessRunner):
    """The stages never see these, so they reach no journal. Like a fixed knob, they always win."""

    def __init__(
        self,
        env: Mapping[str, str],
        job: Job,
        first: Settings,
        on_poll: Callable[[bool], None],
        live_objects: Path | None = None,
    ) -> None:
        self._typed_env = env
        super().__init__(job, self._with_env(first), on_poll, live_objects)

    def _with_env(self, settings: Settings) -> Settings:
        return settings.with_env({**dict(settings.env), **self._typed_env})

    def restart(self, settings: Settings) -> None:
        super().restart(self._with_env(settings))

    def run(self, request: Request[ReplyT]) -> Answer[ReplyT]:
        asked: Any = request
        if settings := getattr(request, "settings", None):
            asked = replace(asked, settings=self._with_env(settings))
        return super().run(asked)
