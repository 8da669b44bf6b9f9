"""One of torch's iterators under `run`: tracing its reads, and timing and noting its batches."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.queues import Queue
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from autotune.inside.guest import asked
from autotune.inside.guest.trainer import WatchedTrainer
from autotune.inside.hooks.deliveries import COMPARED_ITERATIONS, DeliveryLog
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.ledger import LedgerRow
from autotune.inside.hooks.time_ledger import Wait
from autotune.inside.hooks.tracer import ReadWrapper, Tracer
from autotune.inside.hooks.workers import WorkerSet, await_death, with_workers
from autotune.inside.patching import around
from autotune.wire import real_run
from autotune.wire.applying import LoaderMark
from autotune.wire.heartbeat import HeartbeatFile, Phase

_quietly = contextlib.suppress(Exception)


def own_iterator(made: Any) -> Any:
    """Return torch's iterator, if this is one or holds one."""
    found = made if isinstance(made, _BaseDataLoaderIter) else with_workers(made)
    return found if isinstance(found, _BaseDataLoaderIter) else None


def trace_worker(
    heartbeats: HeartbeatFile,
    worker: int,
    dataset: Any,
    wrappers: Sequence[Callable[[Tracer], ReadWrapper]] = (),
) -> None:
    tracer = Tracer(heartbeats, worker, dataset, wrappers, is_guest=True)
    tracer.install()

    def note_unsent(own: Callable[..., None], *arguments: Any) -> None:
        tracer.note(real_run.Unsent(traceback.format_exc()))
        own(*arguments[-2:])  # it is a static method

    around(Queue, "_on_queue_feeder_error", note_unsent)


class WatchedIterator(NamedTuple):
    """What is kept beside one of torch's iterators."""

    mark: LoaderMark
    row: LedgerRow
    log: DeliveryLog
    tracer: Tracer | None = None  # if it has no workers


def resting_tracer(workers: WorkerSet, fetcher: Any) -> Tracer:
    tracer = Tracer(workers.heartbeats, None, fetcher.dataset, is_guest=True)
    tracer.trace(fetcher)
    tracer.dataset, tracer.is_on = None, False  # the dataset may hold the iterator
    return tracer


def _last_indices(iterator: Any, watched: WatchedIterator) -> Any:
    if watched.tracer:
        return watched.tracer.indices
    return asked.asked_of(iterator).get(getattr(iterator, "_rcvd_idx", 0) - 1)


def timed_next(
    own: Callable[[Any], Any],
    iterator: Any,
    watched: WatchedIterator,
    workers: WorkerSet,
    trainer: WatchedTrainer,
) -> Any:
    waiter = workers.heartbeats.of(None)
    waiter.phase = Phase.WAITING
    try:
        with Wait(follower.ledger.times, watched.row):
            batch = own(iterator)
        waiter.progress += 1
        waiter.batches += 1
    except StopIteration:  # any other exception is no progress
        waiter.progress += 1
        follower.ledger.end_iteration(watched.mark)
        with _quietly:
            if watched.log.latest.iteration <= COMPARED_ITERATIONS:
                watched.log.end(iterator._dataset, is_complete=True)
        raise
    except Exception as error:
        await_death(error, getattr(iterator, "_workers", ()))
        raise
    finally:
        waiter.phase = Phase.IDLE
        trainer.heartbeat.progress += 1
    with _quietly:
        follower.ledger.add_batch(watched.mark, watched.row)
        trainer.progress.add_batch(watched.row, batch)
        indices = _last_indices(iterator, watched) if watched.log.wants_batch else None
        watched.log.add_batch(batch, iterator._dataset, indices)
    return batch
