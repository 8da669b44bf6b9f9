"""An asynchronous GPU, faked under dltune's own CUDA class. Tensors stay on the CPU.

    dltune profile fake_gpu:Data --model fake_gpu:Model --batch-size 32

Importing this installs it. The defaults are those of ResNet-50 on a V100.
"""

import contextlib
import os
import sys
import time
import weakref
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils.data import Dataset

from autotune.inside.driver import device

MIB = 1 << 20
ASSERTION = "Loss.cu:245: nll_loss: block: [0,0,0] Assertion `t >= 0 && t < n_classes` failed."


class Allocator:
    """Keeps freed blocks for later, and gives them up only when the device is full."""

    def __init__(self):
        self.capacity, self.outside = 16_000 * MIB, 0
        self.allocated, self.cached, self.retries = 0, [], 0
        self.reset_peaks()

    @property
    def reserved(self):
        return self.allocated + sum(self.cached)

    @property
    def free(self):
        return self.capacity - self.outside - self.reserved

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def allocate(self, size):
        if size in self.cached:
            self.cached.remove(size)
        elif size > self.free:
            self.retries += bool(self.cached)
            self.cached.clear()
            if size > self.free:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 392.00 MiB")
        self.allocated += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def release(self, size):
        self.allocated -= size
        self.cached.append(size)

    @contextlib.contextmanager
    def holding(self, size):
        self.allocate(size)
        try:
            yield
        finally:
            self.release(size)

    def statistics(self, handle=None):
        return {
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.peak_reserved,
            "allocated_bytes.all.peak": self.peak_allocated,
            "num_alloc_retries": self.retries,
        }


class Stream:
    """Kernels are queued, and run one after another."""

    def __init__(self):
        self.ends = deque()  # when each queued kernel will be done
        self.fails_at = float("inf")

    @property
    def done_at(self):
        return max([time.perf_counter(), *self.ends])

    def wait(self, until_queued=0):
        """Like any CUDA call, this also raises the error of a kernel that failed earlier."""
        while len(self.ends) > until_queued:
            time.sleep(max(0.0, self.ends.popleft() - time.perf_counter()))
        if time.perf_counter() >= self.fails_at:
            print(ASSERTION, file=sys.stderr, flush=True)
            raise RuntimeError("CUDA error: device-side assert triggered")

    def launch(self, duration_s, fails=False):
        self.ends.append(self.done_at + duration_s)
        self.fails_at = min(self.fails_at, self.ends[-1]) if fails else self.fails_at
        if os.environ.get("CUDA_LAUNCH_BLOCKING"):
            self.wait()


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self, on=None):
        self.passed_at = stream.done_at

    def elapsed_time(self, later):
        if later.passed_at > time.perf_counter():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (later.passed_at - self.passed_at)


class OnDevice(torch.Tensor):
    is_cpu = False

    def item(self):
        stream.wait()
        return super().item()

    def pin_memory(self, device=None):
        raise RuntimeError(
            "cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned"
        )


def pin(tensor):
    stream.wait(until_queued=sys.maxsize)
    pinned = tensor.clone()
    vars(pinned)["is_fake_pinned"] = True
    host.pinned_bytes = max(host.pinned_bytes, tensor.nbytes)
    return pinned


def zeros_like(tensor, real=torch.zeros_like, **options):
    """An optimizer's state is made by this, two tensors for each of the model's two parameters."""
    if not isinstance(tensor, torch.nn.Parameter):
        return real(tensor, **options)
    memory.allocate(size := host.state_bytes // 4)
    weakref.finalize(made := real(tensor, **options), memory.release, size)
    return made


def fail_to_start():
    raise RuntimeError(host.start_error)


memory, stream = Allocator(), Stream()
host = SimpleNamespace(pinned_bytes=0, state_bytes=0, start_error=None)
cuda = SimpleNamespace(
    is_available=lambda: "driver" not in (host.start_error or ""),
    init=fail_to_start,
    set_device=lambda handle: host.start_error and fail_to_start(),
    device_count=lambda: 2,
    get_device_properties=lambda handle=None: SimpleNamespace(name="Fake GPU", uuid="0123"),
    get_device_capability=lambda: (12, 0),
    get_arch_list=lambda: ["sm_80", "sm_90"],
    mem_get_info=lambda handle=None: (memory.free, 2 * memory.capacity),
    memory_reserved=lambda handle: memory.reserved,
    memory_allocated=lambda handle: memory.allocated,
    memory_stats=memory.statistics,
    reset_peak_memory_stats=lambda handle=None: memory.reset_peaks(),
    empty_cache=memory.cached.clear,
    host_memory_stats=lambda: {"allocated_bytes.current": host.pinned_bytes},
    synchronize=lambda handle=None: stream.wait(),
    default_stream=lambda handle: stream,
    Event=Event,
)
device.torch = SimpleNamespace(
    cuda=cuda,
    device=lambda *_: torch.device("cpu"),
    accelerator=SimpleNamespace(is_available=lambda: False),
    _C=SimpleNamespace(_host_emptyCache=lambda: setattr(host, "pinned_bytes", 0)),
    __version__=torch.__version__,
)
torch.set_num_threads(1)  # a launch is cheap, and a thread pool on busy cores is not
torch.zeros_like = zeros_like
# With these, a DataLoader runs its real pinning thread.
torch.Tensor.pin_memory = lambda self, *_: pin(self)
vars(torch.accelerator).update(
    is_available=lambda: True,
    current_accelerator=lambda check_available=False: None,
    current_device_index=lambda: 0,
    set_device_index=lambda index: None,
)


def serve_scripts():
    """Take this for the device of a script whose loss is on the CPU."""
    device.Device = lambda handle, problem=None: device.Cuda(handle)


class Model(torch.nn.Module):
    """``queue`` is in steps. An input above 100 fails its kernel.

    A new shape's first step tries a workspace of ``spike_mib`` a sample, or of all that is free.
    The first step takes ``outside_mib`` outside the allocator. ``logs`` calls ``.item()``.
    """

    def __init__(
        self, fixed_ms=15.3, sample_ms=2.687, queue=2, logs=False, gradient_scale=1.0,
        free_mib=16_000, weight_mib=200, state_mib=400, sample_mib=83, spike_mib=0, outside_mib=0,
        error=None, error_above=0, start_error=None,
    ):  # fmt: skip
        super().__init__()
        self.head, self.options, self.shapes = torch.nn.Linear(8, 10), locals(), set()
        memory.capacity, host.state_bytes = free_mib * MIB, state_mib * MIB
        host.start_error = start_error

    def forward(self, inputs):
        options, size = SimpleNamespace(**self.options), len(inputs)
        # A copy from pageable memory waits for the stream, and a launch only for a full queue.
        stream.wait(options.queue - 1 if hasattr(inputs, "is_fake_pinned") else 0)
        if options.error and size > options.error_above:
            raise RuntimeError(options.error)
        if not self.shapes:
            memory.outside = options.outside_mib * MIB
            memory.allocate(options.weight_mib * MIB)
            self.shapes.add(None)
        with memory.holding(size * options.sample_mib * MIB):
            room = memory.free + sum(memory.cached)
            spike_bytes = 0 if size in self.shapes else size * options.spike_mib * MIB
            with memory.holding(min(room, spike_bytes)):
                self.shapes.add(size)
        features = inputs.as_subclass(torch.Tensor).flatten(1)[:, :8]
        stream.launch((options.fixed_ms + size * options.sample_ms) / 1000, features.max() > 100)
        outputs = self.head(features)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: gradient * options.gradient_scale)
        if options.logs:
            outputs.detach().sum().as_subclass(OnDevice).item()
        return outputs


def slow_collate(samples):
    time.sleep(0.01)
    return torch.utils.data.default_collate(samples)


class Data(Dataset):
    def __init__(self, length=50_000, read_ms=0.0, bad=None, on_device=False):
        self.length, self.read_ms, self.bad, self.on_device = length, read_ms, bad, on_device

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.read_ms:
            time.sleep(self.read_ms / 1000)
        inputs = torch.full((8,), 1000.0 if index == self.bad else 0.5)
        return inputs.as_subclass(OnDevice) if self.on_device else inputs, index % 10
