"""Laying out a summary's blocks of lines, and leaving out what does not fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autotune.report.literal import literal

Lines = list[Text]
BLANK: Lines = [Text()]


def text(content: str, style: str = "") -> Text:
    return Text(literal(content), style, overflow="fold")


def verbatim(content: str, style: str = "", indent: int = 2) -> Lines:
    """Return lines that are to be copied or clicked, so they are never broken."""
    return [text(" " * indent + line, style) for line in content.splitlines()]


@dataclass(frozen=True)
class Printer:
    console: Console

    def wrapped(self, content: RenderableType, indent: int = 2) -> Lines:
        """Return its lines, without the spaces that Rich pads them with."""
        rendered = self.console.render_lines(Padding(content, (0, 0, 0, indent)), pad=False)
        lines = [Text.assemble(*((s.text, s.style or "") for s in line)) for line in rendered]
        for line in lines:
            line.rstrip()
        return lines

    def rows(self, rows: Sequence[Sequence[str]], styles: Sequence[str]) -> Lines:
        """Return them as a block of their own, after a blank line."""
        if not rows:
            return []
        grid = Table.grid(padding=(0, 2))
        for row in rows:
            grid.add_row(*(text(cell, style) for cell, style in zip(row, styles, strict=False)))
        return BLANK + self.wrapped(grid)

    def print(self, lines: Iterable[Text]) -> None:
        for line in lines:
            self.console.print(line, soft_wrap=True)
