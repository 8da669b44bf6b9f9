"""dltune on workloads with the proportions of real training, judged by a steady plain loop.

    python benchmarks/at_full_size.py [WORKLOAD...] [--seconds 40] [--peer] [--neighbour [N]]

Run it on a quiet machine. --peer adds train-doctor, which takes up to half an hour a workload.
--neighbour tunes each again, N times, beside a program that takes a core half of the time.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass

from compare import loader, run_python, with_train_doctor

import steady  # isort: skip  (compare puts the lab on the path)

NEIGHBOUR = """
import time
while True:
    if time.monotonic() % 6 > 3:
        time.sleep(3)
"""


@dataclass(frozen=True)
class Workload:
    name: str
    model_name: str
    batch_size: int | None
    grid: tuple  # the best settings known
    collate: str | None = None

    @property
    def dataset(self):
        return f"full_size:{self.name}"

    @property
    def model(self):
        return f"full_size:{self.model_name}"


WORKLOADS = {
    one.name: one
    for one in (
        Workload("images", "image_model", 256, (loader(28, 2, 256),)),
        Workload("clips", "clip_model", 16, (loader(20, 4, 16),)),
        Workload("objects", "object_model", 32, (loader(48, 4),)),
        Workload("tokens", "language_model", 8, (loader(1, 2, 8),)),
        Workload("Buffered", "buffered_model", 64, (loader(10, 2, 64),)),
        # A batch of 50 just survives. This is the largest that leaves the 10% that dltune does.
        Workload("Utterances", "SpeechModel", None, (loader(4, 2, 45),), "full_size:pad"),
    )
}


def tune(work):
    options = ["--model", work.model, "--optimizer", "sgd", "--json"]
    options += ["--batch-size", str(work.batch_size)] if work.batch_size else []
    options += ["--collate", work.collate] if work.collate else []
    started = time.perf_counter()
    record = json.loads(run_python("-m", "autotune", "profile", work.dataset, *options).stdout)
    return record, time.perf_counter() - started


@contextlib.contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


def shown(settings):
    queue = f"{settings['num_workers']}x{settings.get('prefetch_factor') or 2}"
    return f"batch {settings['batch_size']}, {queue if settings['num_workers'] else 'no workers'}"


def compare(work, args):
    """Print a row for each pick. Return dltune's share, its time, and whether its interval held."""
    rates = {}

    def judged(settings):
        if shown(settings) not in rates:
            both = settings | {"collate": work.collate}
            rates[shown(settings)] = steady.measure(work.dataset, work.model, both, args.seconds)
        return rates[shown(settings)]

    record, time_s = tune(work)
    rate, (low, high) = judged(record["dataloader"]), record["measured"]["interval"]
    share = rate / max(rate, *map(judged, work.grid))
    error = f"{record['measured']['samples_per_s'] / rate - 1:+.1%}"
    holds = low <= rate <= high
    cells = [shown(record["dataloader"]), f"{share:.2f}", f"{time_s:.0f} s", error]
    print(f"| {work.name} | dltune | {' | '.join(cells)} | {'holds' if holds else 'misses'} |")
    for _ in range(args.neighbour):
        with neighbour():
            beside, beside_s = tune(work)
        warns = any(finding["code"] == "noisy" for finding in beside["findings"])
        cells = [shown(beside["dataloader"]), f"{judged(beside['dataloader']) / rate * share:.2f}"]
        said = "warns" if warns else "is quiet"
        print(f"| | beside a neighbour | {' | '.join(cells)} | {beside_s:.0f} s | | {said} |")
    if args.peer and work.batch_size:
        started = time.perf_counter()
        pick, peer_s = with_train_doctor(work)[0], time.perf_counter() - started
        cells = [shown(pick), f"{judged(pick) / rate * share:.2f}"] if pick else ["fails", ""]
        print(f"| | train-doctor | {' | '.join(cells)} | {peer_s:.0f} s | | |")
    return share, time_s, holds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=40, help="of each turn with the judge")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--neighbour", type=int, nargs="?", const=1, default=0, metavar="TIMES")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(
        "| Workload | Tuner | Pick | Share of best | Time | Prediction | Interval |\n|" + "---|" * 7
    )
    results = [compare(WORKLOADS[name], args) for name in args.workloads]
    shares, times_s, held = zip(*results, strict=True)
    print(
        f"share: geometric mean {statistics.geometric_mean(shares):.3f}, lowest {min(shares):.2f}"
    )
    print(f"time: median {statistics.median(times_s):.0f} s, most {max(times_s):.0f} s")
    print(f"intervals that hold: {sum(held)} of {len(held)}")


if __name__ == "__main__":
    main()
