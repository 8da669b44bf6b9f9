"""The search for the largest batch, and the evidence behind its verdict, on the fake Runner."""

from dataclasses import replace

import pytest
from fake_runner import FakeRunner, check, context_for, tune
from world import World

from autotune.core.resources import Usage
from autotune.core.units import GIB
from autotune.report import wording
from autotune.report.batch_table import batch_table
from autotune.stages.profile import profile
from autotune.stages.search.probe import probe
from autotune.wire.requests import RunEpoch, TimeStep
from autotune.wire.settings import Settings

LOG_NORMAL, TWO_KINDS = 0, 8


def with_own(size=2, **changes):
    world = World.with_lengths(LOG_NORMAL, lists_lengths=True, **changes)
    return replace(world, own_settings=Settings(size).but(num_workers=4))


@pytest.mark.parametrize("reports_device_memory", [True, False])
@pytest.mark.parametrize(("product", "largest"), [(256, 32), (96, 48), (120, 40), (32, 32)])
def test_the_largest_divisor_with_headroom_is_chosen(product, largest, reports_device_memory):
    world = with_own(reports_device_memory=reports_device_memory)

    record = tune(world, effective_batch_size=product)

    rows = {row.batch_size: row for row in record.batch_sizes}
    if not reports_device_memory and product == 120:
        largest = 60  # nothing shows how near the limit that is, and 120 is far above it
    assert (record.dataloader["batch_size"], record.findings) == (largest, [])
    assert all(size * row.gradient_accumulation == product for size, row in rows.items())
    assert all(row.fits == (size <= largest) for size, row in rows.items())
    assert len(rows) <= 8 and "chosen" in {row[0]: row for row in batch_table(record)}[str(largest)]


def test_the_limit_is_found_and_a_smaller_size_that_is_as_fast_is_chosen():
    world = with_own(launch_s=0.0, step_s_per_sample=0.004, noise=0.0)

    record = tune(world, batch_size="1..1024")

    largest = max(row.batch_size for row in record.batch_sizes if row.fits)
    assert 50 <= largest <= 54 and record.dataloader["batch_size"] < 0.75 * largest


def test_a_larger_batch_is_said_to_change_the_optimizers():
    record = tune(with_own(), batch_size="1..16")

    assert [note for note in record.notes if "optimizer's batch from 2 to 16" in note]


@pytest.mark.parametrize("seed", [1, 10 + TWO_KINDS])
def test_all_of_three_million_lengths_are_read_where_they_decide_the_size(seed):
    world = World.with_lengths(seed, samples=3_000_000)

    record = tune(world, batch_size="1..1024")

    assert 0.8 <= world.device_load(record.dataloader["batch_size"]) <= 0.9
    assert record.coverage.longest_is_bounded and not record.coverage.predicted


def test_lengths_are_not_read_at_length_where_memory_is_plentiful():
    record = tune(World.with_lengths(LOG_NORMAL, samples=3_000_000), batch_size="1..2")

    assert record.duration_s < 100
    assert "only predicted: the longest sample" in wording.verdict(record)


def test_a_collate_function_that_cuts_rules_out_longer_samples():
    world = World.with_lengths(LOG_NORMAL, samples=3_000_000, collate_cuts_at=400)

    record = tune(world, batch_size="1..1024")

    assert record.coverage.longest_is_bounded and "collate" in wording.longest(record)
    assert 0.8 <= world.device_load(record.dataloader["batch_size"]) <= 0.9


class FormsOwnBatches(FakeRunner):
    def start(self):
        setup = super().start()
        self._setup = replace(setup, workloads=(replace(setup.workload, forms_batches=False),))
        return self._setup


@pytest.mark.parametrize(
    ("samples", "sizes", "status"),
    [(30_000_000, "2..16", "inconclusive"), (30_000_000, "2", "ok"), (20_000, "2..16", "ok")],
)
def test_a_batch_is_raised_only_once_its_worst_has_been_seen(samples, sizes, status):
    record = tune(with_own(samples=samples), batch_size=sizes, runner=FormsOwnBatches)

    assert record.status == status and ("safe" in wording.verdict(record).lower()) == (
        status == "ok"
    )
    assert status == "ok" or ("--batch-size 2" in record.notes[0] and "--budget" in record.notes[0])
    assert sizes == "2" or status != "ok" or record.coverage.share == 1


class NeverSteps(FakeRunner):
    has_optimizer = True

    def _answer(self, request):
        answer = super()._answer(request)
        if isinstance(request, RunEpoch) and answer.replies:
            known = {"optimizer_stepped": False, "has_optimizer": self.has_optimizer}
            answer.replies = [replace(answer.reply, **known)]
        return answer


@pytest.mark.parametrize(("has_optimizer", "exit_code"), [(True, 3), (False, 0)])
def test_an_optimizer_that_never_stepped_is_no_pass(has_optimizer, exit_code, monkeypatch):
    monkeypatch.setattr(NeverSteps, "has_optimizer", has_optimizer)

    tuned = profile(context_for(World(), runner=NeverSteps))
    checked = check(World(), Settings(32), runner=NeverSteps)

    for record in (tuned, checked):
        assert record.exit_code == exit_code
        assert any("--budget" in note for note in record.notes) == has_optimizer


def test_the_verdict_of_check_says_how_much_was_read():
    record = check(World(samples=30_000_000), Settings(32))

    assert record.coverage.share < 0.01
    assert wording.verdict(record).startswith("Check passed. Rehearsed 0.0")


def test_an_optimizer_state_that_the_first_launch_held_is_counted_once():
    context, stepped = context_for(World()), Usage(host_bytes=5 * GIB)
    context = replace(context, setup=replace(context.runner.start(), usage=stepped))
    asked = context.runner.requests
    context.runner.read_usage = lambda: (
        stepped if any(isinstance(one, TimeStep) for one in asked) else Usage(host_bytes=GIB)
    )

    model = probe(context).model

    assert 5 * GIB <= model.host_bytes(Settings(32)) < 5.5 * GIB


def test_a_smaller_batch_is_never_predicted_to_need_more_than_a_larger_one():
    context = context_for(World(), batch_size="1..8").started()
    asked = context.runner.requests

    def usage():  # the first step's peak holds what is set up only once
        sizes = [one.batch_size for one in asked if isinstance(one, TimeStep)]
        return Usage(host_bytes=(3 if len(set(sizes)) == 1 else 2 if sizes else 1) * GIB)

    context.runner.read_usage = usage

    model = probe(context).model

    needs = [model.host_bytes(Settings(size)) for size in (1, 2, 4, 8)]
    assert needs == sorted(needs)
