"""Which settings of a loader besides the tuned one could change its data.

The standard is stricter than for the tuned loader: an evaluation often uses what reading has left
on the dataset, such as a list of names.
"""

from collections.abc import Iterator

from autotune.core.sameness import Doubt, Keep
from autotune.findings.overlap import misshared_list, misshared_reason, overlap
from autotune.findings.state_changes import with_line
from autotune.wire.delivery import How, WorkerRead, differ
from autotune.wire.times import WorkerProof

_HARMLESS = (How.OPENED, How.VALUE)  # a handle, and a flag that says that it is open


def doubts_of(proof: WorkerProof | None) -> Iterator[Doubt]:
    if not (proof and proof.in_worker and proof.again and proof.in_worker.samples):
        yield from _keep_all("its samples could not be read in a worker")
        return
    first, again = proof.in_worker, proof.again
    if changes := [one for one in first.changes if one.how not in _HARMLESS]:
        yield from _keep_all(f"reading changes {with_line(changes[0], by_reading=True)}")
    elif first.code.counters:
        yield from _keep_all(f"reading changes `{first.code.counters[0].path}`")
    elif differ(first, again, proof.backwards):
        yield from _keep_all("its samples depend on those that were read before")
    elif proof.shares and first.code.holds_iterator:
        yield from _keep_all("the stream holds an iterator, which each worker would copy")
    if not proof.in_trainer or differ(first, again, proof.in_trainer):
        yield Doubt(Keep.READER_COUNT, "its samples differ with and without workers")
        yield Doubt(Keep.READER_KIND, "its samples differ with and without workers")
    if first.code.holds_open_file:
        yield Doubt(Keep.READER_COUNT, "its dataset holds an open file, which workers would share")
    if proof.shares and (reason := _why_unshared(*proof.shares)):
        yield Doubt(Keep.READER_COUNT, reason)
    if proof.listings and (name := misshared_list(proof.listings)):
        yield Doubt(Keep.READER_COUNT, misshared_reason(name))


def is_unsplit(proof: WorkerProof | None) -> bool:
    """Whether each worker of a stream was seen to go through the same samples."""
    first, second = proof.shares if proof and proof.shares else (None, None)
    if not (first and second) or first.asks_num_workers or first.code.is_endless:
        return False
    return overlap(first, second)


def _keep_all(reason: str) -> Iterator[Doubt]:
    yield Doubt(Keep.WORKER_COUNT, reason)
    yield Doubt(Keep.LIFETIME, reason)


def _why_unshared(first: WorkerRead | None, second: WorkerRead | None) -> str | None:
    if not (first and second and first.asks_num_workers):
        return "the stream never asks how many workers there are"
    if overlap(first, second):
        return "with equal seeds, workers yield the same samples"
    if first.draws_as_it_opens and first.code.shuffles:
        return "a worker's share may depend on its random seed"
    return None
