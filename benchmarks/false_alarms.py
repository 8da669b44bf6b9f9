"""Runs `dltune check` again and again on healthy jobs, and counts what it finds.

python benchmarks/false_alarms.py [DATASET... | --scripts] [--times 10] [--busy] [--jobs 1]
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENV = os.environ | {"PYTHONPATH": f"{ROOT / 'tests' / 'lab'}:{ROOT}"}
CONTROLS = ["faults:Healthy", "faults:ShardedStream", "faults:BoundedCache"]
WORKLOADS = ["Jpeg", "Remote", "Table", "ShortEpochs", "Shards", "Light", "long_light"]

HABITS = ["emptied", "recent", "one_cycle", "whole_validation", "set_epoch", "rebuilds"]
SCRIPTS = [
    *(f"cases/ok_{name}.py" for name in ("metric_reset", "while_true")),
    *(f"habits.py {name}" for name in HABITS),
    *(f"with_validation.py {name}" for name in ("lightning epochs", "trainer steps")),
]


def check(dataset):
    is_control = dataset in CONTROLS
    subject = (
        {"command": [sys.executable, *dataset.split()]} if ".py" in dataset else {"target": dataset}
    )
    config = {
        "dataloader": {"batch_size": 16, "num_workers": 2, "persistent_workers": is_control},
        "job": {**subject, "max_memory": "2GiB"},
    }
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "tests" / "scripts", folder, dirs_exist_ok=True)
        Path(folder, "runs").mkdir()
        Path(folder, "dltune.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "autotune", "check", "--json"]
        return json.loads(subprocess.run(command, cwd=folder, env=ENV, capture_output=True).stdout)


@contextlib.contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()


def main():
    everything = [*CONTROLS, *(f"workloads:{name}" for name in WORKLOADS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=everything)
    parser.add_argument("--scripts", action="store_true", help="check healthy scripts instead")
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="keep one core busy meanwhile")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once")
    args = parser.parse_args()
    with busy_core() if args.busy else contextlib.nullcontext():
        for dataset in SCRIPTS if args.scripts else args.datasets:
            with ThreadPoolExecutor(args.jobs) as pool:
                records = list(pool.map(check, [dataset] * args.times))
            passed = sum(record["status"] == "ok" for record in records)
            found = Counter(finding["code"] for one in records for finding in one["findings"])
            slowest_s = max(record["duration_s"] for record in records)
            score = f"{passed} of {args.times} passed, in up to {slowest_s} s"
            print(f"{dataset}: {score}; {dict(found)}", flush=True)
            for finding in (finding for one in records for finding in one["findings"]):
                print(f"  {finding['severity']}: {finding['message']}", flush=True)


if __name__ == "__main__":
    main()
