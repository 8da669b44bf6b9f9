"""The table of the batch sizes that were tried."""

from autotune.core.record import BatchSizeRow, Record
from autotune.core.units import format_rate, format_size

_HEADER = ("batch size", "accumulation", "peak", "samples/s", "tokens/s", "")


def _outcome(row: BatchSizeRow, record: Record) -> str:
    if row.fits:
        return "chosen" if row.batch_size == record.dataloader.get("batch_size") else ""
    return "no headroom" if row.peak_host_bytes else "does not fit"


def _cells(row: BatchSizeRow, record: Record) -> tuple[str, ...]:
    is_on_cpu = record.machine.device_type == "cpu"
    peak_bytes = row.peak_host_bytes if is_on_cpu else row.peak_device_bytes
    return (
        str(row.batch_size),
        str(row.gradient_accumulation),
        format_size(peak_bytes) if peak_bytes else "",
        *(format_rate(rate) if rate else "" for rate in (row.samples_per_s, row.tokens_per_s)),
        _outcome(row, record),
    )


def batch_table(record: Record, most_rows: int | None = None) -> list[tuple[str, ...]]:
    """Return a header and the rows nearest to the chosen size, without empty columns."""
    rows, chosen = record.batch_sizes or [], record.dataloader.get("batch_size") or 1
    nearest = sorted(rows, key=lambda one: max(one.batch_size / chosen, chosen / one.batch_size))
    cells = [_cells(row, record) for row in rows if row in nearest[:most_rows]]
    columns = [n for n, column in enumerate(zip(*cells, strict=True)) if any(column)]
    if all(row.gradient_accumulation == 1 for row in rows) and columns:
        columns.remove(_HEADER.index("accumulation"))
    return [tuple(row[n] for n in columns) for row in (_HEADER, *cells)] if cells else []
