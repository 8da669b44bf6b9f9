"""Progress on stderr: a live view in a terminal, and plain lines anywhere else."""

import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from autotune.core.events import Listener
from autotune.core.units import format_duration, format_rate
from autotune.report.literal import one_line
from autotune.wire.settings import Settings

_QUIET_S = 60.0


class ProgressDisplay(Listener):
    def __init__(self, console: Console, stages: tuple[str, ...], verbose: bool = True) -> None:
        """Unless ``verbose``, it lists no trials, and a log gets a line only now and then."""
        self._is_verbose, self._printed_at = verbose, time.monotonic()
        self._console, self._stages = console, stages
        self._stage = self._activity = ""
        self._started = time.monotonic()
        self._expected_end: float | None = None
        self._trials, self._best_rate, self._best = 0, 0.0, ""
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            console=console,
            get_renderable=self._view,
            refresh_per_second=2,  # drawing competes with the workers
            transient=True,
            redirect_stdout=False,
        )

    def __enter__(self) -> "ProgressDisplay":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def stage_started(self, stage: str, expected_left_s: float | None) -> None:
        is_due = self._is_verbose or time.monotonic() - self._printed_at > _QUIET_S
        if stage != self._stage and is_due and not self._live.is_started:
            self._print(Text(f"[{time.monotonic() - self._started:5.1f}s] {stage}"))
        self._stage = stage
        self._expected_end = None if expected_left_s is None else time.monotonic() + expected_left_s

    def doing(self, text: str) -> None:
        self._activity = one_line(text)

    def tell(self, text: str) -> None:
        self._print(Text(f"     {one_line(text)}", "yellow"))

    def _print(self, line: Text) -> None:
        self._printed_at = time.monotonic()
        self._console.print(line, soft_wrap=True)

    def trial_ended(self, settings: Settings, outcome: str, samples_per_s: float | None) -> None:
        self._trials += 1
        rate = samples_per_s or 0.0
        if is_best := rate > self._best_rate:
            self._best_rate = rate
            self._best = f"  best so far {format_rate(rate)}/s: {settings}"
        if rate:
            result = (f"{format_rate(rate):>9} samples/s", "bold" if is_best else "")
        elif outcome == "ok":
            result = (f"{'rehearsal passed':>19}", "green")
        else:
            result = (f"{outcome:>19}", "red")
        if self._is_verbose:
            self._print(Text.assemble((f"{self._trials:>3}", "dim"), result, f"  {settings}"))

    def _view(self) -> RenderableType:
        now = time.monotonic()
        stages = Text(" > ", "dim").join(
            Text(stage, "bold cyan not dim" if stage == self._stage else "dim")
            for stage in self._stages
        )
        clock = f"   {now - self._started:.0f} s"
        if self._expected_end and self._expected_end > now:
            clock += f", about {format_duration(max(10, self._expected_end - now))} left"
        self._spinner.update(text=Text(self._activity, no_wrap=True, overflow="ellipsis"))
        lines: list[RenderableType] = [Text(), Text.assemble(stages, clock), self._spinner]
        if self._best:
            lines.append(Text(self._best, no_wrap=True, overflow="ellipsis"))
        return Group(*lines)
