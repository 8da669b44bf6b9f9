"""Everything that needs a real GPU, in under 9 minutes and with no network: `make gpu-check`.

    python benchmarks/gpu_check.py [--out FOLDER] [--fake] [STEP ...]

Each step's output stays in the folder, and the table for the docs is printed and saved there.
A step that fails or runs late does not stop the others. --fake rehearses it without a GPU.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATHS = [HERE, HERE.parent, HERE.parent / "tests" / "lab", os.environ.get("PYTHONPATH")]
ENV = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, PATHS)))}
SPECIAL_SCRIPT = HERE.parent / "tests" / "scripts" / "steps_on_a_gpu.py"
LIMIT_S = 525
MACHINE = "nvidia-smi; uname -r; nproc; df /dev/shm; ulimit -n; ls /proc/self/smaps_rollup"
STEPS = (
    "tune judge gate time_shares late_assert on_device script_on_a_full_card "
    "shared real_oom special_steps largest_batch relaunched adapted facts"
)
SPECIAL_STEPS = (
    "reentrant compiled graph_owns_loss compiled_step side_stream replayed "
    "by_autograd_grad last_gpu"
)
REAL = {
    "job": "autotune.demo:Photos --arg length=50000 --arg side=224 --model resnet50",
    "on device": "gpu_jobs:on_device --model gpu_jobs:linear",
    "bad label": {"target": "gpu_jobs:one_bad_label", "model": "gpu_jobs:linear"},
}
FAKE = {
    "job": "fake_gpu:Data --arg read_ms=1 --model fake_gpu:Model --model-arg sample_ms=0.5",
    "on device": "fake_gpu:Data --arg on_device=true --model fake_gpu:Model",
    "bad label": {
        "target": "fake_gpu:Data",
        "args": {"length": 64, "bad": 41},
        "model": "fake_gpu:Model",
    },
}


def codes(record, ignored=()):
    found = (one["code"] for one in record["findings"] if one["severity"] != "info")
    return ", ".join(code for code in found if code not in ignored) or "none"


class Check:
    def __init__(self, folder, is_fake):
        self.folder, self.is_fake, self.jobs = folder, is_fake, FAKE if is_fake else REAL
        self.job = [*self.jobs["job"].split(), "--precision", "bf16"]
        self.loop = [HERE / "plain_loop.py"]
        if is_fake:
            self.loop.append("--fake")
        self.deadline, self.rows, self.tuned = time.monotonic() + LIMIT_S, [], None

    def run(self, name, limit_s, *arguments):
        """Return the exit status and stdout of a Python command."""
        out, err = (self.folder / f"{name}.{kind}" for kind in ("out", "err"))
        limit_s = min(limit_s, self.deadline - time.monotonic())
        if limit_s < 5:
            raise TimeoutError("no time was left")
        with out.open("w") as stdout, err.open("w") as stderr:
            command = [sys.executable, *map(str, arguments)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            done = subprocess.run(command, cwd=self.folder, env=ENV, timeout=limit_s, **streams)
        return done.returncode, out.read_text()

    def dltune(self, name, limit_s, command, *arguments):
        options = ["--json", "--budget", f"{limit_s}s"]
        if command != "check":
            options += ["-o", name + ".yaml"]
        return json.loads(
            self.run(name, limit_s + 5, "-m", "autotune", command, *options, *arguments)[1]
        )

    def plain(self, name, limit_s, loaders, *options):
        loaders = ["--loader", *map(json.dumps, loaders)]
        lines = self.run(name, limit_s, *self.loop, *options, *loaders)[1].splitlines()
        return [json.loads(line) for line in lines]

    @contextlib.contextmanager
    def beside(self, mode):
        command = [sys.executable, HERE / "gpu_jobs.py", mode]
        command = [sys.executable, "-c", "print()"] if self.is_fake else command
        with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE) as neighbour:
            try:
                neighbour.stdout.readline()
                yield
            finally:
                neighbour.kill()

    def row(self, figure, result, is_met=None):
        self.rows.append((figure, result, {True: "yes", False: "**no**", None: ""}[is_met]))

    def tune(self):
        self.tuned = record = self.dltune("tuned", 120, "profile", *self.job)
        is_safe = record["status"] == "ok"
        self.row("ResNet-50's pick", f"{record['dataloader']} in {record['duration_s']} s", is_safe)
        self.row("Its findings", codes(record), codes(record) == "none")

    def judge(self):
        pick, measured = self.tuned["dataloader"], self.tuned["measured"]
        size, workers = pick["batch_size"], max(1, pick["num_workers"])
        usual = {"batch_size": size, "num_workers": workers, "pin_memory": True}
        changes = [{"num_workers": workers + 4}, {"prefetch_factor": 4}, {"batch_size": size // 2}]
        grid = [pick, {"batch_size": size}, *(usual | change for change in changes)]
        grid += [usual | {"pin_memory": not pick["pin_memory"]}]
        own, alone, *others = self.plain("judged", 95, grid, "--seconds", 5)
        gain = own["samples_per_s"] / others[-1]["samples_per_s"]
        self.row("Its rate over that with pin_memory reversed", f"{gain:.2f}", gain >= 0.97)
        share = own["samples_per_s"] / max(one["samples_per_s"] for one in (own, alone, *others))
        self.row("Its share of a grid's best (aim: 0.97)", f"{share:.2f}", share >= 0.97)
        for figure, ours, theirs, aim in (
            ("rate", measured["samples_per_s"], own["samples_per_s"], 0.1),
            ("baseline", measured["baseline_samples_per_s"], alone["samples_per_s"], 0.1),
            ("device peak in MiB", measured["peak_device_bytes"] >> 20, own["peak_mib"], 0.05),
        ):
            name = f"Its {figure}, and a plain loop's (aim: within {aim:.0%})"
            self.row(name, f"{ours:,} and {theirs:,}", abs(ours / theirs - 1) <= aim)

    def gate(self):
        record = self.dltune("gate", 45, "check", "tuned.yaml", "--strict", "--max-slowdown", "20%")
        self.row("`check --strict --max-slowdown 20%`", codes(record), record["status"] == "ok")

    def time_shares(self):
        """With one worker the card is often idle, though the host launches its steps in no time."""
        loader = {"batch_size": 64, "num_workers": 1}
        (ready,) = self.plain("ready", 20, [loader], "--ready", "--seconds", 2)
        watch = ["-m", "autotune", "run", "-o", "watched.json", "--", sys.executable, *self.loop]
        output = self.run("watched", 30, *watch, "--loader", json.dumps(loader), "--seconds", 10)[1]
        busy = json.loads(output)["samples_per_s"] / ready["samples_per_s"]
        step = json.loads((self.folder / "watched.json").read_text())["time_shares"]["step"]
        name = "`run`'s share of steps, and a plain loop's (aim: within 0.1)"
        self.row(name, f"{step:.2f} and {busy:.2f}", abs(step - busy) <= 0.1)

    def late_assert(self):
        loader = {"batch_size": 16, "num_workers": 2, "pin_memory": True}
        config = {"dataloader": loader, "job": self.jobs["bad label"]}
        (self.folder / "bad-label.yaml").write_text(json.dumps(config))
        first = self.dltune("bad-label", 40, "check", "bad-label.yaml")["findings"][0]
        found = f"{first['code']} at sample {first.get('index')}"
        self.row("A label out of range in sample 41", found, found == "model-error at sample 41")

    def on_device(self):
        job = [*self.jobs["on device"].split(), "--batch-size", 64, "--epochs", 3]
        loader = self.dltune("on-device", 25, "profile", *job)["dataloader"]
        is_right = (loader["num_workers"], loader["pin_memory"]) == (0, False)
        self.row("Batches that are already on the GPU", str(loader), is_right)

    def script_on_a_full_card(self):
        options = ["--batch-size", "64..512", "--num-workers", 2 if self.is_fake else 12]
        script = ["--", sys.executable, *self.loop, "--benchmark", "--seconds", 9999]
        with self.beside("hold"):
            record = self.dltune("script", 80, "profile", *options, "--epochs", 3, *script)
        rehearsals = sum(trial["stage"] == "rehearse" for trial in record["trials"])
        result = f"batch {record['dataloader'].get('batch_size')}, {rehearsals} rehearsed"
        is_met = record["status"] == "ok" and rehearsals == 1
        self.row("A script with cudnn.benchmark and 14 GiB free", result, is_met)

    def largest_batch(self):
        script = [HERE.parent / "tests" / "lab" / "language_model.py", *["--fake"] * self.is_fake]
        options = ["--batch-size", "1..128", "--num-workers", 0, "--epochs", 1]
        with self.beside("hold"):
            record = self.dltune("largest", 150, "profile", *options, "--", sys.executable, *script)
            status, output = self.run("largest-epoch", 30, *record["run_command"][1:])
        size, rows = record["dataloader"]["batch_size"], record["batch_sizes"]
        too_large = min(row["batch_size"] for row in rows if not row["fits"])
        result = f"{size} x {record['gradient_accumulation']}, and {too_large} does not fit"
        self.row(
            "The largest batch of a script with 2 x 64", result, (status, output) == (0, "[128]\n")
        )

    def relaunched(self):
        options = [
            "--relaunch",
            "--num-workers",
            "0..2" if self.is_fake else "0..12",
            "--epochs",
            3,
        ]
        script = ["--", sys.executable, *self.loop, "--seconds", 9999]
        record = self.dltune("relaunched", 120, "profile", *options, *script)
        peak_mib = (record["measured"].get("peak_device_bytes") or 0) >> 20
        result = f"{record['dataloader']}, with {peak_mib:,} MiB on the device"
        # A watched script's device is that of its loss, which the fake GPU leaves on the CPU.
        is_met = record["status"] == "ok" and (self.is_fake or peak_mib > 0)
        self.row("A script that is only watched", result, is_met)

    def adapted(self):
        """Workers are forked from a process that uses CUDA and pins memory."""
        loader = json.dumps({"batch_size": 64, "num_workers": 1, "pin_memory": True})
        adapt = ["-m", "autotune", "run", "--adapt", "-o", "adapted.json", "--", sys.executable]
        status, _ = self.run("adapted", 50, *adapt, *self.loop, "--loader", loader, "--seconds", 25)
        record = json.loads((self.folder / "adapted.json").read_text())
        counts = [1, *(one["after"] for one in record["run"]["worker_changes"])]
        is_met = status == 0 and codes(record) == "none" and (self.is_fake or counts[-1] > 1)
        self.row("The workers under `run --adapt`", " -> ".join(map(str, counts)), is_met)

    def shared(self):
        with self.beside("compute"):
            job = [*self.job, "--batch-size", 64, "--num-workers", 2, "--epochs", 3]
            found = codes(self.dltune("shared", 30, "profile", *job))
        self.row("Beside a busy process", found, None if self.is_fake else "device-shared" in found)

    def real_oom(self):
        test = [HERE.parent / "tests" / "gpu", "-s", "-p", "no:cacheprovider"]
        status, output = self.run("oom", 45, "-m", "pytest", *test)
        outcome = output.strip().splitlines()[-1].strip("= ")
        is_met = status == 0 and "passed" in outcome
        self.row("Recovery from a real OOM", outcome, None if self.is_fake else is_met)

    def special_steps(self):
        """They run side by side, since nothing here is timed."""
        kinds = SPECIAL_STEPS.split()[:1] if self.is_fake else SPECIAL_STEPS.split()
        with ThreadPoolExecutor(2 * len(kinds)) as pool:
            tuned, watched = pool.map(self.tune_special, kinds), pool.map(self.watch_special, kinds)
            for kind, found, is_same in zip(kinds, tuned, watched, strict=True):
                result = f"`profile`: {found}. Under `run`: {'the same' if is_same else 'changed'}"
                self.row(f"A step of the kind `{kind}`", result, found == "ok, none" and is_same)

    def tune_special(self, kind):
        script = ["--", sys.executable, SPECIAL_SCRIPT, kind]
        record = self.dltune(kind, 90, "profile", "--num-workers", 0, "--epochs", 3, *script)
        return f"{record['status']}, {codes(record, ignored=('noisy', 'device-shared'))}"

    def watch_special(self, kind):
        """The watched run is first, so that it has to compile."""
        watch = ["-m", "autotune", "run", "--watch-only", "-o", f"{kind}.run.json"]
        watch += ["--on-stall", "stop", "--hang-timeout", 2, "--", sys.executable]
        watched = self.run(f"{kind}-watched", 60, *watch, SPECIAL_SCRIPT, kind)
        return watched[0] == 0 and watched == self.run(f"{kind}-alone", 40, SPECIAL_SCRIPT, kind)

    def facts(self):
        sizes = [{"batch_size": size, "pin_memory": True} for size in (32, 128)]
        options = ["--ready", "--benchmark", "--precision", "fp16", "--seconds", 1]
        for one in self.plain("facts", 35, sizes, *options):
            size = one.pop("settings")["batch_size"]
            self.row(f"A plain fp16 loop on a ready batch of {size}", str(one))

    def table(self):
        card = self.tuned["machine"].get("device") if self.tuned else "an unknown device"
        rows = [(f"On {card}", "Result", "Met"), ("---",) * 3, *self.rows]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"))
    parser.add_argument("--fake", action="store_true")
    parser.add_argument("steps", nargs="*", default=STEPS.split(), help=f"of: {STEPS}")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    check = Check(args.out.resolve(), args.fake)
    with (args.out / "machine.txt").open("w") as file:
        subprocess.run(MACHINE, shell=True, stdout=file, stderr=file)
    for name in args.steps:
        print(f"{LIMIT_S - (check.deadline - time.monotonic()):3.0f} s  {name}", file=sys.stderr)
        try:
            getattr(check, name)()
        except Exception as error:
            check.row(name, f"failed: {type(error).__name__}; see its .err file", False)
        (args.out / "table.md").write_text(check.table())
    print(check.table())
    sys.exit(any(met == "**no**" for _, _, met in check.rows))


if __name__ == "__main__":
    main()
