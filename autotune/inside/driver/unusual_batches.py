"""Spotting the batches on which a step could fail for the first time."""

from typing import Any

from autotune.inside.batches import extremes


class UnusualBatches:
    """Picks the batches that get a step when there is no time for a step on each."""

    def __init__(self) -> None:
        self.largest_bytes = 0
        self._layouts: set[object] = set()
        self._blank_fields: set[int] = set()
        self._short_sizes: set[int] = set()
        self._integer_bounds: dict[int, int] = {}

    def is_new(self, batch: Any, is_short: bool) -> bool:
        found = extremes(batch)
        is_new = found.size_bytes > self.largest_bytes or found.layout not in self._layouts
        self.largest_bytes = max(self.largest_bytes, found.size_bytes)
        self._layouts.add(found.layout)
        is_new |= not self._blank_fields.issuperset(found.blank_fields)
        self._blank_fields.update(found.blank_fields)
        if is_short and found.size_bytes not in self._short_sizes:
            self._short_sizes.add(found.size_bytes)
            is_new = True
        for position, bound in enumerate(found.integer_bounds):
            if bound > self._integer_bounds.get(position, -1):
                self._integer_bounds[position] = bound
                is_new = True
        return is_new
