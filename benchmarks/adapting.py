"""Runs whole jobs under `dltune run --adapt`, with no tuning, beside settings found by hand.

python benchmarks/adapting.py [CASE...] [--rounds 3] [--keep FOLDER]

A case is one of tests/lab/whole_job.py. The runs take turns, and each figure is a median. Run it on
a quiet machine. --keep is for the records, from which `dltune report` draws the timelines.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from on_whole_jobs import DLTUNE, JOB, clock

CASES = ["untuned", "storage_slows", "leaks_in_one_epoch", "already_right"]
LEFT_ALONE = "already_right"  # compared with its plain run, and in its content too


def compare(case, rounds, folder):
    job, record = [sys.executable, JOB, case], folder / f"{case}.json"
    adapt = [*DLTUNE, "run", "--adapt", "--max-memory", "2GiB", "-o", record, "--", *job]
    other, digest = (job, "content") if case == LEFT_ALONE else ([*job, "--by-hand"], "order")
    adapted, reference, records = [], [], []
    for _ in range(rounds):
        adapted.append(clock(*adapt, cwd=folder))
        records.append(json.loads(record.read_text()))
        reference.append(clock(*other))
        print(case, adapted[-1], reference[-1], file=sys.stderr, flush=True)
    ours, theirs = (
        statistics.median(one["share"] for one in runs) for runs in (adapted, reference)
    )
    is_same = {one[digest] for one in adapted} == {clock(*job, "--instant")[digest]}
    changes = statistics.median(len(one["run"]["worker_changes"]) for one in records)
    peak_mib = max(one["measured"]["peak_host_bytes"] for one in records) >> 20
    cells = [case, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.3f}", f"{changes:g}"]
    cells += [f"{peak_mib:,} MiB", f"the same {digest}" if is_same else "**differs**"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    columns = ["Job", "The model's share", "By hand", "Ratio", "Changes", "Peak memory", "Digest"]
    print(f"| {' | '.join(columns)} |\n|" + "---|" * len(columns))
    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.keep or Path(temporary)).resolve()
        folder.mkdir(exist_ok=True)
        for case in args.cases:
            compare(case, args.rounds, folder)


if __name__ == "__main__":
    main()
