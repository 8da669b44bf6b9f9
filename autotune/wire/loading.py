"""Where the time of loading goes, as a rank reports it."""

from dataclasses import dataclass
from enum import Enum

from autotune.wire.requests import Order, Request
from autotune.wire.settings import Settings


class Work(Enum):
    """What is done to a sample on its way to the model."""

    READ = "reading"
    COLLATE = "collation"
    TRANSFER = "transfer between processes"
    PIN = "pinning"
    COPY = "copy to the device"


@dataclass(frozen=True)
class Reopened:
    path: str
    opens: int
    samples: int


@dataclass(frozen=True)
class PlaceCost:
    """What one place costs each sample, without the profiler's own overhead."""

    work: Work
    cpu_s: float
    wait_s: float = 0.0
    location: str | None = None
    source: str = ""
    transform: str | None = None  # within a Compose
    is_loop: bool = False  # the other lines of a tight loop are counted with this one
    callee: str | None = None  # the function in which most of its time ends up
    decode_s: float = 0.0  # in image decoders
    receive_s: float = 0.0  # the trainer's part of a transfer
    reopened: Reopened | None = None

    @property
    def wall_s(self) -> float:
        return self.cpu_s + self.wait_s


@dataclass(frozen=True)
class WideField:
    """A field of a sample that a narrower type would hold."""

    path: str
    dtype: str
    size_bytes: int
    fits_uint8: bool


@dataclass(frozen=True)
class SampleTraits:
    """What was seen of the samples that can explain a cost."""

    decoded_pixels: int = 0
    kept_pixels: int = 0
    wide_field: WideField | None = None
    list_path: str = ""
    list_values: int = 0  # Python numbers in that field


@dataclass(frozen=True)
class LoadingProfile:
    places: tuple[PlaceCost, ...]
    samples: int  # that were read under the profiler
    traits: SampleTraits


@dataclass(frozen=True)
class ProfileLoading(Request[LoadingProfile]):
    """Load under a profiler, without steps, and time nothing else."""

    settings: Settings
    order: Order
    sample_s: float  # expected
    profile_s: float  # counted from when the source is open
    max_s: float
    warm_whole: bool = False
