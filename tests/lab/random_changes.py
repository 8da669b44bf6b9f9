"""Resizes, renews and kills a loader's workers at random moments, and compares its batches.

    python random_changes.py FIRST_SEED END_SEED [START_METHOD]

It plays the watcher itself, in a new fork for each run. It prints what it has done, as JSON.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from fake_pinning import pretend
from torch.utils.data import DataLoader, Dataset

from autotune.inside.adapting import policy
from autotune.inside.hooks.workers import worker_sets
from autotune.wire.adapting import MeterFile
from autotune.wire.real_run import RUN_VARIABLE, RunPlan

EPOCHS, LOADER, LIMIT_S = 2, 1, 300


class Rows(Dataset):
    def __init__(self, length, blob_bytes):
        self.length, self.blob_bytes = length, blob_bytes

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.004 * (index % 13 == 0))
        draw = f"{random.random()} {np.random.rand()} {torch.rand(()).item()}"
        return (
            torch.tensor(index),
            b"x" * self.blob_bytes,
            draw,
            torch.initial_seed() % 2**62,
            os.getpid(),
        )


def seed_by_id(worker):
    np.random.seed(worker)


def loader_of(rng, method):
    workers, batch_size = rng.randint(1, 3), rng.choice([None, 1, 3, 3])
    data = Rows(rng.randint(30, 45) * (batch_size or 1) + 1, rng.choice([0, 0, 100_000]))
    return DataLoader(
        data,
        batch_size,
        shuffle=True,
        num_workers=workers,
        prefetch_factor=rng.randint(1, 3),
        persistent_workers=rng.random() < 0.5,
        pin_memory=rng.random() < 0.3,
        in_order=rng.random() < 0.9,
        worker_init_fn=rng.choice([None, seed_by_id]),
        multiprocessing_context=method,
    )


def kill(workers, pid):
    workers.instructions.must_replace = True
    if pid in (one.pid for one in multiprocessing.active_children()):
        os.kill(pid, signal.SIGKILL)


def disturb(rng, meter, iterator, done):
    workers, action = worker_sets.get(iterator), rng.random()
    pid = rng.choice(iterator._workers).pid
    if action < 0.15:
        meter.wanted_workers, meter.is_told = rng.randint(1, 6), True
    elif action < 0.25 and meter.is_told:
        meter.pid_to_renew = pid
    elif action < 0.27 and workers:
        done["kills"] += 1
        timer = threading.Timer(rng.random() / 100, kill, (workers, pid))
        timer.start()
        return timer
    return None


def train(seed, method, folder):
    """Without a folder, nothing is installed or disturbed."""
    rng, actions, done = random.Random(seed), random.Random(-seed), Counter()
    if folder:
        os.environ[RUN_VARIABLE] = RunPlan(folder=folder).to_text()
        policy.install()
    pretend()
    torch.manual_seed(seed)
    loader, fed, draws, seeds, timers = loader_of(rng, method), [], [], {}, []
    for _ in range(EPOCHS):
        batches, end = [], rng.choice([None, None, 20]) if loader.in_order else None
        for indices, _, draw, worker_seed, pid in (iterator := iter(loader)):
            batches.append(indices.tolist())
            draws += [draw] if isinstance(draw, str) else draw
            seeds[np.ravel(pid)[0].item()] = np.ravel(worker_seed)[0].item()
            torch.rand(3)
            if folder:
                meter = MeterFile(Path(folder), 0, os.getpid()).of(LOADER)
                before = meter.workers, meter.renewed_pid
                done["resizes"] += before[0] != done.pop("workers", before[0])
                done["renewals"] += before[1] != done.pop("renewed", 0)
                done["workers"], done["renewed"] = before
                timers.append(disturb(actions, meter, iterator, done))
                time.sleep(0.002 if method == "fork" else 0.25)
            if len(batches) == end:
                break
        fed.append(batches if loader.in_order else sorted(batches))
        for timer in filter(None, timers):
            timer.join()
    assert len(set(seeds.values())) == len(seeds), "two workers have had one seed"
    assert len(set(draws)) == len(draws)
    del loader, iterator
    counts = {name: done[name] for name in ("resizes", "renewals", "kills")}
    return fed, torch.rand(()).item(), counts


def in_a_fork(*arguments):
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(train(*arguments)))
    process.start()
    sender.close()
    try:
        assert answer.poll(LIMIT_S), f"{arguments} hangs"
        return answer.recv()
    except EOFError:
        raise AssertionError(f"{arguments} has failed") from None
    finally:
        process.join(30)
        process.kill()


def main():
    first, end, method = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv[3:], "fork"][0]
    done = Counter()
    for seed in range(first, end):
        with tempfile.TemporaryDirectory() as folder:
            *disturbed, counts = in_a_fork(seed, method, folder)
        *undisturbed, _ = in_a_fork(seed, "fork", None)
        assert disturbed == undisturbed, f"seed {seed} has other batches"
        done.update(counts, runs=1)
    print(json.dumps(done))


if __name__ == "__main__":
    main()
