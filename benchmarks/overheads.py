"""What the tuner itself costs: its share of the CPU, constructors, and growth with dataset size.

python benchmarks/overheads.py
"""

import contextlib
import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
ENV = os.environ | {"PYTHONPATH": f"{ROOT / 'tests' / 'lab'}:{ROOT}", "TERM": "xterm"}
DLTUNE = [sys.executable, "-m", "autotune"]
COUNTED = """
import workloads
def data():
    with open("constructions", "a") as file:
        file.write("x")
    return workloads.{}()
"""


def supervising_cpu_s(supervisor):
    """The supervisor, its keeper and the process that holds the imports."""
    keepers = supervisor.children()
    family = [supervisor, *keepers, *(child for keeper in keepers for child in keeper.children())]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def while_measuring(folder, workload):
    """Return the share of all cores that supervising takes during trials, with the live view on."""
    (folder / "counted.py").write_text(COUNTED.format(workload))
    (folder / "constructions").write_text("")
    screen, terminal = pty.openpty()
    job = ["profile", "counted:data", "--model", "workloads:fast_device", "--batch-size", "32"]
    run = psutil.Popen([*DLTUNE, *job], cwd=folder, env=ENV, stdout=terminal, stderr=terminal)
    os.close(terminal)
    marks, shown = {}, b""
    with contextlib.suppress(OSError):
        while shown := shown[-100:] + os.read(screen, 4096):
            for words in (b"prefetch", b"a fresh process"):
                if words in shown and words not in marks:
                    marks[words] = time.perf_counter(), supervising_cpu_s(run)
    run.wait()
    (start_s, start_cpu_s), (end_s, end_cpu_s) = marks.values()
    return (end_cpu_s - start_cpu_s) / (end_s - start_s) / len(os.sched_getaffinity(0))


def check_at_size(folder, size):
    job = {"target": "variations:Huge", "args": {"size": size}}
    config = {"dataloader": {"batch_size": 16, "num_workers": 2}, "job": job}
    (folder / "dltune.yaml").write_text(json.dumps(config))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    run = psutil.Popen([*DLTUNE, "check", "--json"], cwd=folder, env=ENV, **pipes)
    started, sizes = time.perf_counter(), []

    def watch():
        with contextlib.suppress(psutil.Error):
            while True:
                sizes.append(run.memory_info().rss)
                time.sleep(0.5)

    threading.Thread(target=watch, daemon=True).start()
    peak_bytes = json.loads(run.communicate()[0])["measured"]["peak_host_bytes"]
    print(
        f"check on {size:,} samples: {time.perf_counter() - started:.1f} s, supervisor "
        f"{max(sizes) >> 20} MiB, trial {(peak_bytes - 40 * size) >> 20} MiB without the sampler"
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for workload in ("Jpeg", "Remote"):
            share = while_measuring(folder, workload)
            built = len((folder / "constructions").read_text())
            print(f"{workload}: supervising takes {share:.1%} of the CPU; built {built} times")
        for size in (100_000, 10_000_000):
            check_at_size(folder, size)


if __name__ == "__main__":
    main()
