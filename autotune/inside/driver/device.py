"""The device of a rank. Every call to an accelerator's runtime is made here."""

import gc
import platform
import re
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from autotune.core.errors import UsageError, headline
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.time_ledger import CudaClock
from autotune.wire.replies import DeviceInfo

_CACHE_ALLOWANCE = 1.25  # of live tensors: reserved memory beyond this is given up under pressure
_NO_GPU = r"no NVIDIA driver|No (CUDA|HIP) GPUs are available|not compiled with"


class Device:
    """The CPU, and the defaults for whatever an accelerator cannot report."""

    has_events = False  # without them, a mark tells only when the work was queued

    def __init__(self, handle: torch.device, cuda_problem: str | None = None) -> None:
        self.handle, self._cuda_problem = handle, cuda_problem

    def info(self) -> DeviceInfo:
        return DeviceInfo("cpu", _processor_name(), cuda_problem=self._cuda_problem)

    def mark(self) -> Any:
        """Return a mark of when the work queued so far is done, without waiting for it."""
        return time.perf_counter()

    def between_s(self, earlier: Any, later: Any) -> float:
        """Return the time between two marks, once the device has passed both."""
        return float(later - earlier)

    def synchronize(self) -> None:
        """Wait for queued work, which on the CPU is none."""

    def release(self) -> None:
        """Give back cached memory, and start a new peak."""

    def release_pinned(self) -> None:
        """Give back the pinned host memory that earlier batches have left cached."""

    def peak_bytes(self) -> int | None:
        return None

    def live_bytes(self) -> int:
        return 0

    def pinned_bytes(self) -> int:
        return 0


class Accelerator(Device):
    """Whatever ``torch.accelerator`` drives, such as MPS or XPU."""

    def info(self) -> DeviceInfo:
        kind = self.handle.type
        return DeviceInfo(kind, kind, can_pin=kind != "mps")

    def synchronize(self) -> None:
        torch.accelerator.synchronize(self.handle)

    def release(self) -> None:
        gc.collect()
        backend = torch.get_device_module(self.handle)
        for name in ("empty_cache", "reset_peak_memory_stats"):
            if hasattr(backend, name):
                getattr(backend, name)()

    def peak_bytes(self) -> int | None:
        peak = getattr(torch.get_device_module(self.handle), "max_memory_reserved", None)
        return int(peak()) if peak else None


class Cuda(Device):
    """CUDA, and ROCm, which torch drives through the same module."""

    has_events = True

    def __init__(self, handle: torch.device) -> None:
        super().__init__(handle)
        # Read the free memory, which leaves out our CUDA context and other processes. Add what
        # the user's module has already put on the device, since the peak will count it too.
        free_bytes, self._total_bytes = torch.cuda.mem_get_info(handle)
        self._free_bytes = free_bytes + torch.cuda.memory_reserved(handle)
        self._retries = 0

    def info(self) -> DeviceInfo:
        properties = torch.cuda.get_device_properties(self.handle)
        uuid = getattr(properties, "uuid", None)
        return DeviceInfo(
            kind="cuda",
            name=properties.name,
            can_pin=True,
            total_bytes=self._total_bytes,
            free_bytes=self._free_bytes,
            uuid=str(uuid) if uuid else None,
            visible_count=torch.cuda.device_count(),
            also_used=tuple(
                f"cuda:{index}"
                for index in range(torch.cuda.device_count())
                if index != self.handle.index and torch.cuda.memory_reserved(index)
            ),
        )

    def mark(self) -> Any:
        stream = follower.ledger.times.step_stream or torch.cuda.default_stream(self.handle)
        return CudaClock(torch.cuda, stream).mark()

    def between_s(self, earlier: Any, later: Any) -> float:
        return float(earlier.elapsed_time(later)) / 1000

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.handle)

    def release(self) -> None:
        gc.collect()  # frees the tensors that tracebacks hold in cycles after an OOM
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.handle)
        self._retries = torch.cuda.memory_stats(self.handle).get("num_alloc_retries", 0)

    def release_pinned(self) -> None:
        getattr(torch._C, "_host_emptyCache", bool)()

    def peak_bytes(self) -> int:
        """Return what the steps since ``release`` need, inside torch's allocator and outside."""
        stats = torch.cuda.memory_stats(self.handle)
        needed = stats.get("reserved_bytes.all.peak", 0)
        if stats.get("num_alloc_retries", 0) == self._retries:  # so no block was hard to place
            needed = min(needed, _CACHE_ALLOWANCE * stats.get("allocated_bytes.all.peak", 0))
        # cuDNN, cuBLAS and NCCL allocate for themselves, on first use.
        free_bytes = torch.cuda.mem_get_info(self.handle)[0]
        outside = self._free_bytes - free_bytes - stats.get("reserved_bytes.all.current", 0)
        return int(needed + max(0, outside))

    def live_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.handle)

    def pinned_bytes(self) -> int:
        # Absent in torch 2.6.
        statistics: dict[str, int] = getattr(torch.cuda, "host_memory_stats", dict)()
        return int(statistics.get("allocated_bytes.current", 0))


def _processor_name() -> str:
    try:
        listed = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        listed = None
    return listed[1] if listed else platform.processor() or "cpu"


def _present() -> dict[str, int]:
    """Return how many devices there are of each kind, best first."""
    if torch.cuda.is_available():
        return {"cuda": torch.cuda.device_count(), "cpu": 1}
    if torch.accelerator.is_available() and (current := torch.accelerator.current_accelerator()):
        return {current.type: torch.accelerator.device_count(), "cpu": 1}
    return {"cpu": 1}


def cuda_problem() -> str | None:
    """Return why torch cannot use a GPU that is there. ``is_available`` only says no."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if torch.cuda.is_available():
            return None
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        return None if re.search(_NO_GPU, str(error)) else headline(str(error))
    return None


def broken_installation(error: BaseException) -> UsageError | None:
    """Return the refusal for an error that no settings, data or model could avoid."""
    if "no kernel image is available" in str(error):
        major, minor = torch.cuda.get_device_capability()
        return UsageError(
            f"torch {torch.__version__} has no kernel for this GPU, which is sm_{major}{minor}. "
            f"It was built for {', '.join(torch.cuda.get_arch_list())}.",
            "Install a build of torch, and of any CUDA extension, that lists this architecture.",
        )
    if re.search("busy or unavailable|exclusive-thread device", str(error)):
        return UsageError(
            f"The GPU refuses this process: {headline(str(error))}.",
            "Its compute mode may allow only one (nvidia-smi -q -d COMPUTE). End the other, "
            "or choose a free GPU with CUDA_VISIBLE_DEVICES.",
        )
    return None


def open_script_device(name: str) -> Device:
    """Open the device that a script has chosen by itself, and leave its current one alone."""
    handle = torch.device(name)
    if handle.type == "cpu":
        return Device(handle, cuda_problem())
    if handle.type != "cuda":
        return open_device(handle.type)
    return Cuda(
        torch.device("cuda", torch.cuda.current_device()) if handle.index is None else handle
    )


def open_watched_device(name: str) -> Device:
    """For a script's own loop. On the CPU, ask CUDA nothing: later forks could not use it."""
    return open_device(name) if name == "cpu" else open_script_device(name)


def open_device(requested: str | None, local_rank: int = 0) -> Device:
    if requested == "cpu":
        return Device(torch.device("cpu"))
    if (requested or "cuda").startswith("cuda") and (problem := cuda_problem()):
        remedy = "Update the driver or install a torch built for it, or pass --device cpu."
        raise UsageError(f"torch {torch.__version__} cannot use the GPU: {problem}.", remedy)
    present = _present()
    kind, _, number = (requested or next(iter(present))).partition(":")
    if kind == "cpu":
        return Device(torch.device("cpu"))
    index = int(number or 0) + local_rank if (number or "0").isdecimal() else None
    if index is None or index >= present.get(kind, 0):
        names = [f"{name}:{n}" for name, count in present.items() for n in range(count)]
        wanted = f"{kind}:{index}" if local_rank else requested
        raise UsageError(
            f"The device '{wanted}' is not available: torch {torch.__version__} sees "
            f"{', '.join(names).replace('cpu:0', 'cpu')}.",
            "Pass one of those as --device, or check the driver and CUDA_VISIBLE_DEVICES.",
        )
    handle = torch.device(kind, index)
    if kind == "cuda":
        try:
            torch.cuda.set_device(handle)
            return Cuda(handle)
        except RuntimeError as error:
            raise broken_installation(error) or error from None
    if present[kind] > 1:
        torch.get_device_module(handle).set_device(handle)
    return Accelerator(handle)
