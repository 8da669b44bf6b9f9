"""Naming what held the memory that has run out."""

import pytest

from autotune.core.answers import Answer, Setup
from autotune.core.finding import OverMemory
from autotune.core.job import Job
from autotune.core.resources import HOST_MEMORY, Host
from autotune.core.units import GIB, KIB, MIB
from autotune.findings.circumstances import Circumstances
from autotune.findings.crashes import diagnose
from autotune.wire.memory_notes import Census, Holder, SentViews
from autotune.wire.settings import Settings


def ran_out_with(*notes):
    setup = Setup(Job(target="a:b"), Host(2, 2 * GIB, 2 * GIB, None, None, None))
    answer = Answer([], symptom=OverMemory(2 * GIB, 2 * GIB), memory_notes=list(notes))
    return diagnose(answer, Circumstances(setup, Settings(4).but(num_workers=2)))


def census(entries, reads=0, **known):
    holder = Holder("`rows`", entries, entries * MIB, "d.py:7", **known)
    return Census(1, 0, reads, entries * MIB, 0, (holder,))


def test_a_buffer_that_fills_within_one_read_is_named_with_what_it_would_need():
    cause = ran_out_with(census(512, capacity=1024, is_local=True, shuffles=True))

    assert "shuffle buffer `rows` held 512 of up to 1,024" in cause.finding().message
    assert (cause.location, cause.used_bytes, cause.is_held_by_readers) == ("d.py:7", 3 * GIB, True)


def test_an_attribute_that_has_grown_is_named():
    cause = ran_out_with(*(census(100 * n, reads=100 * n) for n in range(1, 6)))
    assert (cause.location, cause.is_held_by_readers) == ("d.py:7", False)


def test_gaps_in_the_heap_are_named():
    finding = ran_out_with(Census(1, 0, 40, GIB, 800 * MIB, ())).finding()
    assert "fragmentation" in finding.message and "MALLOC_MMAP_THRESHOLD_" in finding.remedy


def test_views_are_named():
    cause = ran_out_with(SentViews(1, 0, "sample[0]", "d.py:3", 4, 4 * KIB, 4, 100 * MIB, 1, 4))
    assert "needs 1.0 KiB and carries 25.0 MiB" in cause.finding().message


@pytest.mark.parametrize(
    "notes",
    [
        [census(900, reads=10), census(900, reads=500)],
        [census(20, is_local=True)],
        [Census(1, 0, 40, GIB, 50 * MIB, ())],
        [SentViews(1, 0, "sample[0]", None, 4, 4 * KIB, 4, MIB, 1, 4)],
    ],
    ids=["loaded beforehand", "a small buffer", "few gaps", "small views"],
)
def test_what_did_not_take_it_is_not_blamed(notes):
    cause = ran_out_with(*notes)
    assert (cause.advice, cause.remarks) == (HOST_MEMORY.remedy, ())
