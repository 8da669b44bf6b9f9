"""Tunes whole jobs, runs them, and compares dltune's claims with each job's own clock.

python benchmarks/on_whole_jobs.py [CASE...] [--rounds 3]
python benchmarks/on_whole_jobs.py --script train.py [ARGUMENT...]
python benchmarks/on_whole_jobs.py --relaunch [CASE...]

A case is one of tests/lab/whole_job.py, which also has settings that were found by hand. The runs
take turns, and each figure is a median. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
JOB = HERE.parent / "tests" / "lab" / "whole_job.py"
DLTUNE = [sys.executable, "-m", "autotune"]


def output(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    if result.returncode:
        sys.exit(f"{command} has failed:\n{result.stderr[-3000:]}")
    return result.stdout


def clock(*command, cwd=None):
    return json.loads(output(*command, cwd=cwd).splitlines()[-1])


def model_share(record):
    return record["time_shares"]["step"] + record["time_shares"]["validation_step"]


def compare(name, command, rounds, folder, by_hand=None):
    config, ran = folder / f"{name}.yaml", folder / f"{name}.run.json"
    record = json.loads(output(*DLTUNE, "profile", "--json", "-o", config, "--", *command))
    runs = {"own": [], "tuned": [], "by hand": []}
    for _ in range(rounds):
        runs["own"].append(clock(*command))
        tuned = clock(*DLTUNE, "run", config, "-o", ran, "--", *command)
        runs["tuned"].append(tuned | {"seen": model_share(json.loads(ran.read_text()))})
        runs["by hand"] += [clock(*command, by_hand)] if by_hand else []

    def median(kind, key):
        return statistics.median(one[key] for one in runs[kind])

    real = median("own", "seconds") / median("tuned", "seconds")
    claimed = record["measured"].get("gain", 1.0)
    cells = [name, f"{record['duration_s']:.0f} s", f"{claimed:.2f}", f"{real:.2f}"]
    cells += [f"{model_share(record):.2f}", f"{median('tuned', 'seen'):.2f}"]
    shares = (median(kind, "share") for kind in ("own", "tuned", "by hand") if by_hand)
    print(f"| {' | '.join([*cells, *(f'{share:.2f}' for share in shares)])} |", flush=True)
    others = [one["dataloader"] for one in record.get("other_loaders", ())]
    print(record["dataloader"], *others, file=sys.stderr)


def compare_with_hand(case, rounds, folder):
    """Tune it the slower way. The job's own settings are not timed."""
    command, config = [sys.executable, JOB, case], folder / f"{case}.yaml"
    options = ["--json", "--relaunch", "-o", config]
    record = json.loads(output(*DLTUNE, "profile", *options, "--", *command))
    under_run = [*DLTUNE, "run", config, "-o", folder / f"{case}.run.json", "--", *command]
    runs = [(clock(*under_run), clock(*command, "--by-hand")) for _ in range(rounds)]
    tuned, by_hand = (statistics.median(pair[side]["share"] for pair in runs) for side in (0, 1))
    shares = f"{tuned:.2f} | {by_hand:.2f} | {tuned / by_hand:.2f}"
    print(f"| {case} | {record['duration_s']:.0f} s | {shares} |", flush=True)
    others = [one["dataloader"] for one in record.get("other_loaders", ())]
    print(record["dataloader"], *others, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["plain_validation", "validation_restarts"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--relaunch", action="store_true")
    parser.add_argument("--script", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    columns = ["Job", "Tuning", "Claimed gain", "Real gain", "Model's share by profile", "By run"]
    columns += [] if args.script else ["Its own clock: before", "Tuned", "By hand"]
    if args.relaunch:
        columns = ["Job", "Tuning", "The model's share: tuned", "By hand", "Ratio"]
    print(f"| {' | '.join(columns)} |\n|" + "---|" * len(columns))
    with tempfile.TemporaryDirectory() as folder:
        if args.script:
            command = [sys.executable, HERE / "clocked.py", *args.script]
            compare(Path(args.script[0]).stem, command, args.rounds, Path(folder))
        for case in () if args.script else args.cases:
            if args.relaunch:
                compare_with_hand(case, args.rounds, Path(folder))
            else:
                compare(case, [sys.executable, JOB, case], args.rounds, Path(folder), "--by-hand")


if __name__ == "__main__":
    main()
