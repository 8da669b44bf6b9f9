"""Standing in for the steps of a script that would end if it took any more."""

import statistics
import time


class FewSteps:
    """Lets the script take ``real`` batches, and then spends the time that their steps took."""

    def __init__(self, real: int, warming: int) -> None:
        self.left, self._warming = real, warming
        self._times_s: list[tuple[float, float]] = []  # on the clock, and on the CPU

    def add(self, step_s: float, cpu_s: float) -> None:
        self.left -= 1
        self._times_s.append((step_s, cpu_s))

    def stand_in(self) -> None:
        timed = self._times_s[self._warming :] or self._times_s[-1:] or [(0.0, 0.0)]
        step_s, cpu_s = map(statistics.fmean, zip(*timed, strict=True))
        started = time.perf_counter()
        while time.perf_counter() < started + min(step_s, cpu_s):
            time.sleep(0)  # keeps a core busy, but lets the pinning thread run
        time.sleep(max(0.0, started + step_s - time.perf_counter()))
