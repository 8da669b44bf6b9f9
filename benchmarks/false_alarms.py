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
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENV = os.environ | {"PYTHONPATH": f"{ROOT / 'tests' / 'lab'}:{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
CONTROLS = ["faults:Healthy", "faults:ShardedStream", "faults:BoundedCache"]
WORKLOADS = ["Jpeg", "Remote", "Table", "ShortEpochs", "Shards", "Light", "long_light"]

HABITS = ["emptied", "recent", "one_cycle", "whole_validation", "set_epoch", "rebuilds"]
CHANGES = ["unread 2p", "peeks 2p", "idle_library 2p", "method 2", "shuffles_its_share 2"]
CASES = ["metric_reset", "while_true", "mosaic_shared_flag", "stream_buffer"]
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
SCRIPTS = [
    *(f"cases/ok_{name}.py" for name in CASES),
    *(f"habits.py {name}" for name in HABITS),
    *(f"with_validation.py {name}" for name in ("lightning epochs", "trainer steps")),
    *(f"changes_its_data.py {words}" for words in CHANGES),
    *(f"cases/validation_loaders.py {name}" for name in ("dropped", "last_two")),
    *(f"{TORCHRUN} cases/ok_ddp_{name}.py" for name in ("agreed_stop", "weighted")),
    *(f"{TORCHRUN} two_ranks.py {name}" for name in ("sampler", "own_shards", "slices", "joins")),
]


def check(dataset):
    persists = dataset in CONTROLS or dataset.endswith(("2p", "shared_flag.py"))
    subject = (
        {"command": [sys.executable, *dataset.split()]} if ".py" in dataset else {"target": dataset}
    )
    workers = 0 if "two_ranks.py" in dataset else 2  # as each script has it
    config = {
        "dataloader": {"batch_size": 16, "num_workers": workers, "persistent_workers": persists},
        "job": {**subject, "max_memory": "3GiB" if TORCHRUN in dataset else "2GiB"},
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


def show(subject, records):
    passed = sum(record["status"] == "ok" for record in records)
    findings = [finding for record in records for finding in record["findings"]]
    slowest_s = max(record["duration_s"] for record in records)
    print(f"{subject}: {passed} of {len(records)} passed, in up to {slowest_s} s", flush=True)
    for finding in findings:
        print(f"  {finding['severity']} {finding['code']}: {finding['message']}", flush=True)


def main():
    everything = [*CONTROLS, *(f"workloads:{name}" for name in WORKLOADS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=everything)
    help = "check healthy scripts instead: all, or those whose command has this text"
    parser.add_argument("--scripts", nargs="?", const=".py", metavar="TEXT", help=help)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--busy", action="store_true", help="keep one core busy meanwhile")
    parser.add_argument("--jobs", type=int, default=1, help="checks that run at once")
    args = parser.parse_args()
    subjects = [one for one in SCRIPTS if args.scripts in one] if args.scripts else args.datasets
    load = busy_core() if args.busy else contextlib.nullcontext()
    with load, ThreadPoolExecutor(args.jobs) as pool:
        finished = pool.map(check, [one for one in subjects for _ in range(args.times)])
        for subject in subjects:
            show(subject, list(islice(finished, args.times)))


if __name__ == "__main__":
    main()
