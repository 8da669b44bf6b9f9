"""The real watcher on a scripted run: real heartbeat files, but no process and no waiting.

A script is a generator. It writes heartbeats as the hooks would, and yields how many seconds then
pass. What it returns is the command's exit status.
"""

import itertools
import pickle
from dataclasses import dataclass, replace
from types import SimpleNamespace

from autotune.core.answers import Setup
from autotune.core.config import Config
from autotune.core.job import Job
from autotune.core.resources import Host, Usage
from autotune.core.run_plan import WatchPlan
from autotune.core.units import GIB
from autotune.monitor.limits import Cgroups
from autotune.monitor.system import system
from autotune.watch import measurements, watcher
from autotune.watch.watcher import Watcher
from autotune.wire.appending import append
from autotune.wire.frames import Frame, Raised
from autotune.wire.heartbeat import NO_INDEX, Phase
from autotune.wire.real_run import LoaderSeen, TrainerFiles, WorkerDied
from autotune.wire.replies import BadSample
from autotune.wire.script_epochs import LoaderUse
from autotune.wire.settings import Settings

HOST = Host(8, 64 * GIB, 20 * GIB, 4 * GIB, 4 * GIB, 1024)
FIRST_PID = 1 << 23  # above any real one
BATCH_SIZE, EPOCH_BATCHES = 8, 100
_TORCH = "/env/site-packages/torch"
IN_DATASET = (Frame("/job/data.py", 17, "__getitem__"),)
IN_SCRIPT = (Frame("/job/train.py", 40, "main"),)
IN_STEP = (*IN_SCRIPT, Frame(f"{_TORCH}/nn/modules/module.py", 1, "_call_impl"))
IN_COMPILER = (*IN_STEP, Frame(f"{_TORCH}/_inductor/codecache.py", 1, "compile"))
IN_BARRIER = (*IN_SCRIPT, Frame(f"{_TORCH}/distributed/distributed_c10d.py", 1, "barrier"))
IN_CHECKPOINT = (Frame(f"{_TORCH}/distributed/checkpoint/utils.py", 1, "save"), *IN_BARRIER)
IN_DEBUGGER = (*IN_STEP, Frame("/env/lib/python3/pdb.py", 1, "interaction"))
IN_GET_DATA = (*IN_SCRIPT, Frame(f"{_TORCH}/utils/data/dataloader.py", 1, "_get_data"))


@dataclass
class Process:
    """What the system would say about a process."""

    pid: int
    frames: tuple = ()
    cpu_share: float = 0.0
    is_running: bool = True
    zombie_status: int | None = None
    is_runnable: bool = False
    is_stopped: bool = False
    is_deadlocked: bool = False
    is_reading_input: bool = False
    is_writing_output: bool = False

    def set(self, **facts):
        for name, value in facts.items():
            getattr(self, name)  # which catches a typo
            setattr(self, name, value)


class Machine:
    """A clock, and processes that stand in for the system's."""

    def __init__(self, monkeypatch):
        self.now_s, self.oom_kills = 0.0, 0
        self.processes, self._pids = {0: Process(0, is_running=False)}, itertools.count(FIRST_PID)
        for name in [name for name in vars(self.processes[0]) if hasattr(system, name)]:
            monkeypatch.setattr(system, name, lambda pid, n=name: getattr(self.processes[pid], n))
        monkeypatch.setattr(system, "cpu_s", lambda pid: self.processes[pid].cpu_share * self.now_s)
        monkeypatch.setattr(system, "descriptor_limit", lambda pid: HOST.open_files)
        monkeypatch.setattr("autotune.monitor.stalls.descendants", lambda pid: [])
        monkeypatch.setattr(system, "missing_guards", list)
        monkeypatch.setattr(Cgroups, "oom_kills", lambda _: self.oom_kills)

    def clock(self):
        return self.now_s

    def start(self):
        pid = next(self._pids)
        self.processes[pid] = Process(pid)
        return self.processes[pid]


class ScriptedRun(Machine):
    """It is also the watcher's command, and its reader of memory."""

    def __init__(self, folder, monkeypatch):
        super().__init__(monkeypatch)
        monkeypatch.setattr(measurements, "shutil", self)
        monkeypatch.setattr(measurements, "TreeMemory", lambda *_: self)
        monkeypatch.setattr(watcher, "tree_pids", lambda _: self.processes.keys() - self.strangers)
        self.folder, self.process = folder, self.start()
        self.pid, self.status = self.process.pid, None
        self.usage, self.poll_s, self.is_signalled = Usage(host_bytes=GIB), None, False
        self.strangers, self.ended_workers, self.stacks_read_at = set(), [], []
        self.told, self.saved, self.stopped_at = [], [], None
        self._script, self._resumes_at = iter(()), 0.0

    def watch(self, script, on_stall="report", config=None, command="train", **options):
        """Return the last record. ``options`` are the job's."""
        config, job = config or Config(), Job().with_options(options | {"command": command.split()})
        setup = Setup(job, replace(HOST, allowed_bytes=job.max_memory or HOST.allowed_bytes))
        plan, self._script = WatchPlan(setup, config, on_stall), script
        self.lost_pids = Watcher(plan, self.folder, self, self._tell, self._save).run()
        return self.saved[-1][1]

    def _tell(self, news):
        self.told.append((self.now_s, news))

    def _save(self, record):
        self.saved.append((self.now_s, record))

    @property
    def alarms(self):
        """Each finding as it was printed: when, its code and its severity."""
        return [(at, one.code, one.severity) for at, one in self.told if not isinstance(one, str)]

    @property
    def lines(self):
        return [one for _, one in self.told if isinstance(one, str)]

    def trainer(self, rank=0, ranks=1):
        """A lone trainer is the command itself, and ranks are its children."""
        return Trainer(self, self.process if ranks == 1 else self.start(), rank, ranks)

    def is_running(self, wait_s):
        while self.status is None and self.now_s >= self._resumes_at:
            try:
                self._resumes_at = self.now_s + next(self._script)
            except StopIteration as end:
                self._end(end.value or 0)
        if self.status is None:
            self.now_s += self.poll_s or wait_s
        return self.status is None

    def _end(self, status):
        self.status = status
        for process in self.processes.values():
            process.is_running = False

    def is_being_ended(self):
        return self.is_signalled

    def stack(self, pid, path):
        self.stacks_read_at.append(self.now_s)
        return self.processes[pid].frames

    def end_worker(self, pid):
        self.ended_workers.append(pid)
        self.processes[pid].set(is_running=False, zombie_status=-9)

    def stop(self):
        self.stopped_at = self.now_s
        self._end(-15)

    def disk_usage(self, path):
        return SimpleNamespace(free=HOST.shm_total_bytes - self.usage.shm_bytes)

    def count_libraries(self):
        self.has_counted_libraries = True

    def estimate(self, processes):
        return self.usage


class Trainer:
    """It begins in the twelfth epoch, between two steps."""

    def __init__(self, run, process, rank, ranks):
        self.run, self.process, self.rank = run, process, rank
        self.files = TrainerFiles(run.folder, rank, process.pid)
        self.counters, self.heartbeat = self.files.counters, self.files.main.of(None)
        self.counters.ranks, self.counters.epoch, self.counters.has_stepped = ranks, 12, True
        self.counters.epoch_batches = EPOCH_BATCHES
        self.heartbeat.pid, self.heartbeat.phase = process.pid, Phase.BETWEEN
        self.heartbeat.index, process.frames = NO_INDEX, IN_SCRIPT

    def loader(self, workers=2, **options):
        return Loader(self, workers, **options)

    def note(self, note):
        append(self.files.main.notes_path, pickle.dumps(note))

    def exit(self):
        """End as Python does by itself, also after an exception."""
        self.counters.has_ended, self.process.is_running = True, False


class Loader:
    def __init__(self, trainer, workers, can_recover=False, is_stream=False, trains=True):
        self.trainer, self.number, self._trains = trainer, trainer.counters.channels, trains
        self.file = trainer.files.channels.channel(self.number)
        self.instructions, self.heartbeat = self.file.instructions, self.file.of(None)
        self.instructions.loader, self.instructions.can_recover = self.number, can_recover
        self.heartbeat.pid, self.heartbeat.index = trainer.process.pid, NO_INDEX
        trainer.counters.channels += 1
        settings = Settings(BATCH_SIZE).but(num_workers=workers, multiprocessing_context="fork")
        use = LoaderUse(f"train.py:{30 + self.number}", settings, trains, not is_stream)
        trainer.note(LoaderSeen(self.number, use))
        self.start_workers(workers)

    def start_workers(self, count=2, phase=Phase.IDLE):
        self.instructions.starts += 1
        self.file.expect_workers(count)
        self.workers = [self.trainer.run.start() for _ in range(count)]
        for number, worker in enumerate(self.workers):
            self.file.of(number).pid, self.file.of(number).phase = worker.pid, phase

    def _reader(self, worker):
        return self.trainer.process if worker is None else self.workers[worker]

    def wait(self):
        self.heartbeat.phase, self.trainer.process.frames = Phase.WAITING, IN_GET_DATA

    def stick(self, worker=1, index=41, is_awaited=True, frames=IN_DATASET, **facts):
        """Begin a read that does not end. Worker None is the trainer."""
        if is_awaited:
            self.wait()
        self.file.of(worker).phase, self.file.of(worker).index = Phase.READING, index
        self._reader(worker).set(frames=frames, **facts)

    def deliver(self, batches=1, wait_s=0.0, step_s=0.0):
        """End every read, and hand batches to the trainer."""
        for worker in (None, *range(len(self.workers))):
            self.file.of(worker).phase = Phase.IDLE
            self.file.of(worker).progress += batches
        self.heartbeat.batches += batches
        self.trainer.heartbeat.progress += batches
        self.trainer.process.frames, counters = IN_SCRIPT, self.trainer.counters
        if self._trains:
            self.trainer.files.main.instructions.fed_batches += batches
            self.trainer.files.main.instructions.begun_steps += batches
            counters.batches += batches
            counters.samples += batches * BATCH_SIZE
            counters.wait_ns += round(wait_s * 1e9)
            counters.step_ns += round(step_s * 1e9)
            epochs, counters.batches_in_epoch = divmod(
                counters.batches_in_epoch + batches, EPOCH_BATCHES
            )
            counters.epoch += epochs

    def train(self, seconds, wait_s=0.01, step_s=0.09):
        """Train on it, taking these times for each batch."""
        for _ in range(seconds):
            batches = round(1 / (wait_s + step_s))
            self.deliver(batches, batches * wait_s, batches * step_s)
            yield 1

    def note(self, note):
        append(self.file.notes_path, pickle.dumps(note))

    def note_error(self, index=41, worker=1, exit_status=None):
        raised = Raised("OSError: truncated file", IN_DATASET, exit_status)
        self.note(BadSample(self.trainer.rank, worker, index, (index,), raised, loader=self.number))

    def note_death(self, status, worker=1):
        """Have the trainer collect a worker that has died."""
        self.workers[worker].set(is_running=False, zombie_status=None)
        state, epoch = self.file.processes()[1 + worker], self.trainer.counters.epoch
        self.trainer.note(WorkerDied(state, status, epoch, bool(self.instructions.can_recover)))

    def crash(self, worker=1):
        """Leave the stack that faulthandler writes."""
        text = 'Current thread 0x1:\n  File "/job/data.py", line 17 in __getitem__\n'
        self.file.stack_path(self._reader(worker).pid).write_text(text)
