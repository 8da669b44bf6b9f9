"""What the tuner itself costs: its share of the CPU, constructors, and growth with dataset size.

python benchmarks/overheads.py
"""

import contextlib
import json
import os
import pty
import statistics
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
INTERVAL_S = 0.25
COUNTED = """
import workloads
def data():
    with open("constructions", "a") as file:
        file.write("x")
    return workloads.{}()
"""


def cpu_s(pids):
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def supervising_shares(supervisor, stop):
    """Yield, each interval, what is not a trial's share of all cores, and the trial's processes."""
    keeper, reaper = sorted(supervisor.children(), key=psutil.Process.create_time)
    pids = [supervisor.pid, keeper.pid, reaper.pid, reaper.children()[0].pid]
    before_s = cpu_s(pids)
    while not stop.wait(INTERVAL_S):
        used_s, before_s = cpu_s(pids) - before_s, cpu_s(pids)
        yield used_s / INTERVAL_S / len(os.sched_getaffinity(0)), descendants(pids[-1])


def descendants(pid):
    with contextlib.suppress(psutil.Error):
        return {process.pid for process in psutil.Process(pid).children(recursive=True)}
    return set()


def beside_workers(intervals):
    """Return the shares of the intervals that lie inside one trial with workers."""
    triples = zip(intervals, intervals[1:], intervals[2:], strict=False)
    return [share for (_, a), (share, b), (_, c) in triples if a == b == c and len(b) > 1]


def while_measuring(folder, workload):
    """Follow a run with the live view on, from its first trial until the rehearsal."""
    (folder / "counted.py").write_text(COUNTED.format(workload))
    (folder / "constructions").write_text("")
    screen, terminal = pty.openpty()
    job = ["profile", "counted:data", "--model", "workloads:fast_device", "--batch-size", "32"]
    job += ["--allow-write", "constructions"]
    run = psutil.Popen([*DLTUNE, *job], cwd=folder, env=ENV, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shares, stop, shown = [], threading.Event(), b""
    sampler = threading.Thread(target=lambda: shares.extend(supervising_shares(run, stop)))
    with contextlib.suppress(OSError):
        while shown := shown[-100:] + os.read(screen, 4096):
            if b"prefetch" in shown and sampler.ident is None:
                sampler.start()
            if b"epoch 1" in shown:
                stop.set()
    stop.set()
    run.wait()
    return shares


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
            intervals = while_measuring(folder, workload)
            overall = statistics.fmean(share for share, _ in intervals)
            built = len((folder / "constructions").read_text())
            print(
                f"{workload}: supervising takes {statistics.fmean(beside_workers(intervals)):.1%} "
                f"of the CPU while workers run, {overall:.1%} with the work between trials; "
                f"built {built} times"
            )
        for size in (100_000, 10_000_000):
            check_at_size(folder, size)


if __name__ == "__main__":
    main()
