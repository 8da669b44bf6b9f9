"""Serving the supervisor's requests, in place of the training loader's iterator."""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.core.errors import UsageError, exhausted_resource, is_recoverable_oom
from autotune.inside.checks import reference
from autotune.inside.checks.length_columns import look_up_lengths
from autotune.inside.checks.new_workers import read_in_new_workers
from autotune.inside.checks.pickling import why_not_picklable
from autotune.inside.checks.setup_mistakes import setup_mistake
from autotune.inside.driver.costs import SamplePool, time_step
from autotune.inside.driver.culprits import NotFinite, long_sample, whole_numbers
from autotune.inside.driver.device import broken_installation
from autotune.inside.driver.driver import Driver, Steps
from autotune.inside.driver.epochs import Epoch
from autotune.inside.driver.ranks import UnevenStreams
from autotune.inside.driver.timing import measure
from autotune.inside.driver.worst_batch import is_cut_by_collate, step_on_longest
from autotune.inside.hooks.sample_files import listed_file
from autotune.inside.hooks.workers import deaths
from autotune.inside.loader import workload
from autotune.inside.loader.direct_reads import count_shards, pose_as_only_worker
from autotune.inside.loader.samplers import repeats_despite_set_epoch
from autotune.wire import requests
from autotune.wire.delivery import ReadInNewWorkers, TrySetEpoch, WorkerRead
from autotune.wire.frames import describe, is_users_file
from autotune.wire.heartbeat import Phase
from autotune.wire.loading import ProfileLoading
from autotune.wire.replies import RankError, Workload
from autotune.wire.settings import Handle

_OURS = f"{Path(__file__).parents[1]}{os.sep}"


def serve(
    driver: Driver, has_step: bool, handles: Sequence[Handle], snippet: Sequence[str] = ()
) -> Iterator[Any]:
    """Answer requests until there are no more. Yields each batch that is to get a step."""
    link, pool = driver.link, SamplePool(driver)
    reply: object = replace(
        _workload(driver, has_step), handles=tuple(handles), snippet=tuple(snippet)
    )
    while True:
        link.heartbeat.phase = Phase.IDLE
        link.heartbeat.progress += 1
        link.send(reply)
        request = link.receive()
        if request is None:
            return
        link.heartbeat.phase = Phase.WAITING
        driver.is_timed = isinstance(request, requests.TimeStep | requests.Measure)
        driver.is_on_ready_batch = isinstance(request, requests.TimeStep | requests.StepOnLongest)
        try:
            try:
                deaths.release()
                reply = yield from _answer(driver, pool, request)
            finally:
                deaths.are_held = True
        except UsageError as error:
            reply = error.as_reply()
        except NotFinite as error:
            reply = error.found
        except (Exception, SystemExit) as error:
            reply = failure(driver, error)


def _answer(driver: Driver, pool: SamplePool, request: requests.Request[Any]) -> Steps[Any]:
    if not (isinstance(request, requests.Measure) and request.settings == driver.loader.settings):
        driver.end_kept_workers()
    match request:
        case requests.TimeSamples():
            return pool.time_samples(request)
        case requests.PoseAsWorker():
            return pose_as_only_worker(driver.loader.template)
        case requests.CountShards():
            return count_shards(driver.loader.dataset, request.max_s)
        case requests.TimeStep():
            return (yield from time_step(driver, pool, request))
        case requests.LookUpLengths():
            return look_up_lengths(driver, request)
        case requests.StepOnLongest():
            return (yield from step_on_longest(driver, pool, request))
        case requests.CollateLonger():
            return is_cut_by_collate(driver, pool, request)
        case requests.Measure():
            return (yield from measure(driver, request))
        case ProfileLoading():
            from autotune.inside.profiling.epoch import profile_loading  # most launches need none

            return profile_loading(driver, request)
        case requests.RunEpoch():
            return (yield from Epoch(driver, request).run())
        case requests.ReadWithoutWorkers():
            return reference.read(driver, request)
        case ReadInNewWorkers():
            return _read_in_new_workers(driver, request)
        case TrySetEpoch():
            return reference.changes_by_set_epoch(driver)
        case requests.CountStream():
            return reference.count_stream(driver, request)
        case requests.FindMutation():
            return reference.find_mutation(driver, request)
        case requests.CompareOrders():
            return repeats_despite_set_epoch(driver.loader.template)
        case requests.FindSetupMistake():
            job, link, template = driver.job, driver.link, driver.loader.template
            if not link.heartbeats.rank and (
                mistake := setup_mistake(job, template, link.heartbeat)
            ):
                raise mistake
            return None
        case requests.NameFiles():
            files = {index: listed_file(driver.loader.dataset, index) for index in request.indices}
            return {index: file for index, file in files.items() if file}
        case requests.TryPickling():
            return why_not_picklable(driver.loader.template)
    raise TypeError(f"unknown request {request!r}")


def _read_in_new_workers(driver: Driver, request: ReadInNewWorkers) -> list[WorkerRead | None]:
    loader = driver.loader
    loader.close()
    if driver.link.heartbeats.rank:
        return []
    keys = list(islice(loader.indices(), request.reads)) if loader.can_replay else []
    return read_in_new_workers(loader.template, keys, request, driver.link.heartbeat)


def failure(driver: Driver, error: BaseException) -> object:
    if refusal := broken_installation(error):
        return refusal.as_reply()
    raised = describe(error)
    stepped = whole_numbers(index for batch in driver.stepped_indices for index in batch)
    may_recover, long = driver.is_on_ready_batch, None
    in_step = driver.link.heartbeat.phase in (Phase.WARMING, Phase.STEPPING)
    if in_step and exhausted_resource(raised.text) and not may_recover:
        last = list(driver.stepped_indices)[-driver.warm_up_batches :]
        indices = (index for batch in last[::-1] for index in batch)
        long = long_sample(driver.loader.dataset, indices)
    deaths.note_after(error)
    return RankError(
        driver.link.heartbeats.rank,
        raised,
        Phase(driver.link.heartbeat.phase),
        short_batch=driver.short_batch,
        uneven_ranks=isinstance(error, UnevenStreams),
        recovered=may_recover and driver.ranks.size == 1 and is_recoverable_oom(raised.text),
        stepped_indices=stepped,
        long_sample=long,
    )


def _workload(driver: Driver, has_step: bool) -> Workload:
    loader, device, script = driver.loader, driver.device.info(), driver.script
    persists = script.forced_persistence if script else loader.never_ends or None
    own = loader.own_settings()
    own = own if persists is None else own.but(persistent_workers=persists)
    own = own.but(pin_memory=own.pin_memory and device.can_pin)
    return replace(
        workload.of_process(device),
        **workload.of_loader(loader.template, script),
        length=loader.length,
        batches=loader.own_batches,
        population=loader.population,
        has_length=loader.can_replay and bool(loader.length or loader.own_batches),
        shuffles=loader.can_replay and not loader.is_own,
        has_step=has_step,
        can_change_batch_size=loader.forms_batches or bool(loader.stated_batch_size),
        forms_batches=loader.forms_batches,
        own_settings=own if loader.is_own else None,
        lists_files=loader.can_replay and bool(listed_file(loader.dataset, 0)),
        forced_persistence=persists,
        code_digest=_code_digest(),
        bypassed_class=loader.bypassed_class,
        sampler_bytes=loader.sampler_bytes,
    )


def _code_digest() -> str:
    """Return a checksum of the user's own code, by which a resumed search notices an edit."""
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = {name for name in names if isinstance(name, str) and name.endswith(".py")}
    checksum = 0
    for name in sorted(one for one in files if is_users_file(one) and not one.startswith(_OURS)):
        with contextlib.suppress(OSError):
            checksum = zlib.crc32(Path(name).read_bytes(), checksum)
    return f"{checksum:08x}"
