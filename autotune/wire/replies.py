"""What ranks tell the supervisor: replies, failures, and notes about single samples."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from autotune.wire.applying import Candidate, LoaderMark
from autotune.wire.frames import Raised
from autotune.wire.heartbeat import Phase
from autotune.wire.settings import Handle, Settings

MAX_ODD_LABELS = 1000  # rows that are listed; then only the first with each value


@dataclass(frozen=True)
class ScriptFacts:
    """What the first launch of a script finds out, so that later ones need not."""

    location: str  # where the training loader is built
    mark: LoaderMark
    loader_key: str
    device: str
    batches_per_step: int  # that the script fetches together, before the steps that use them
    iterated_at: str | None = None  # the loop
    earlier_iterations: int = 0  # over that loader before it is trained on, as for statistics
    also_trained_on: tuple[str, ...] = ()  # the keys of other training loaders
    max_batches: int | None = None  # that the script takes, if it has been seen to end
    skipped_batches: int = 0  # that it throws away before its first step, to resume an epoch
    has_saved_state: bool = False  # a StatefulDataLoader's
    never_ends: bool = False  # its sampler
    makes_own_iterators: bool = False  # a subclass, on which persistent_workers has no effect
    has_inner_loader: bool = False  # which its dataset iterates, in the trainer
    under_run: Candidate | None = None  # what `run` would take it for, if for the tuned one
    compiles: bool = False  # with torch.compile
    accumulation: int | None = 1  # batches in an optimizer step; None if its optimizer made none
    optimizer_at: str | None = None  # the line that steps it
    batches_are_steps: bool = False  # since its steps cannot be seen

    @property
    def forced_persistence(self) -> bool | None:
        """What its workers do, whatever the setting."""
        return True if self.never_ends else False if self.makes_own_iterators else None

    @property
    def step_batches(self) -> int:
        """After so many batches, every part of its loop has run."""
        return max(self.batches_per_step, self.accumulation or 1)

    def accumulating(self, batches: int) -> "ScriptFacts":
        """Return those of a launch with another accumulation. A Trainer fetches that many."""
        fetches_all = self.batches_per_step == self.accumulation
        fetched = batches if fetches_all else self.batches_per_step
        return replace(self, accumulation=batches, batches_per_step=fetched)


@dataclass(frozen=True)
class DeviceInfo:
    kind: str  # torch's device type
    name: str
    can_pin: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None  # before the model was loaded
    uuid: str | None = None
    visible_count: int = 1
    also_used: tuple[str, ...] = ()  # other devices on which this process holds memory
    cuda_problem: str | None = None  # why torch could not use a GPU that is there


@dataclass(frozen=True)
class StepsAlone:
    """The first steps of a script that no loader feeds."""

    count: int
    step_s: float | None  # from one backward pass to the next
    device_bytes: int | None
    optimizer_stepped: bool


@dataclass(frozen=True)
class Workload:
    """What a rank has built, and what it can be asked to do with it."""

    device: DeviceInfo
    length: int | None = None  # samples in an epoch
    batches: int | None = None  # in an epoch, where the loader forms them its own way
    population: int | None = None  # samples to draw from, if an epoch may leave some out
    has_length: bool = False  # the sampler fixes the length; a stream can only declare one
    can_replay: bool = True  # samples can be chosen, skipped and read again by index
    splits_itself: bool = False  # the dataset, not torch, deals samples to workers and ranks
    shuffles: bool = False  # trials shuffle the dataset, which came without a sampler
    has_step: bool = False
    has_set_epoch: bool = False
    resamples: bool = False  # a stream says that its workers draw with replacement
    resumes_by: str | None = None  # from a position that depends on the number of workers
    worker_init_location: str | None = None
    samples_per_worker: int | None = None  # as a stream declares
    can_change_batch_size: bool = True
    forms_batches: bool = True  # any samples can be put in one batch, in torch's usual way
    own_settings: Settings | None = None
    bypassed_class: str | None = None  # a loader whose __iter__ would ignore a trial's settings
    sampler_bytes: int = 0  # that the real run's shuffling sampler needs, and trials do not
    lists_files: bool = False  # so a sample's file can be told from its index
    forced_persistence: bool | None = None  # what its workers do, whatever the setting
    handles: tuple[Handle, ...] = ()
    snippet: tuple[str, ...] = ()  # code that builds this loader from a config
    code_digest: str = ""  # of the user's own modules
    ranks: int = 1
    script: ScriptFacts | None = None
    batch_s: float | None = None  # from one step to the next, in a script that is only watched
    steps_alone: StepsAlone | None = None  # in place of ``script``
    default_start_method: str = "fork"
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SampleCosts:
    count: int
    wall_s: float  # per sample, collation included
    cpu_s: float
    spread: float  # standard deviation over mean
    first_read_s: float  # paid once by each process
    reread_s: float | None
    sample_bytes: int  # in a collated batch
    tensors_per_batch: int
    tensors_per_sample: float = 0.0  # tensors that collation does not stack
    own_batch_samples: int | None = None  # where the loader forms batches its own way
    shapes_vary: bool = False  # of batches that hold the same number of samples
    on_device: bool = False  # batches hold tensors that are already on an accelerator
    can_be_pinned: bool = True
    burst_samples: int | None = None  # where one slow read fetches this many, again and again


@dataclass(frozen=True)
class StepCost:
    batch_size: int
    step_s: float
    cpu_s: float
    device_bytes: int | None = None
    host_share: float = 1.0  # of the step, after which the host is free to load the next batch
    tokens: float | None = None  # in a batch, without padding


@dataclass(frozen=True)
class OddLabel:
    """A label or a token id that a named model has no place for, and that its step replaces."""

    what: Literal["label", "token id"]
    value: float
    count: int  # of classes, or of tokens in the vocabulary
    rank: int = 0
    index: int | None = None  # in a stream, the position among the samples delivered
    batch: tuple[int, ...] = ()
    is_exact: bool = True  # or else it may be any sample of the batch


@dataclass(frozen=True)
class Timing:
    """The timed start of an epoch after the first. A round is one batch from each worker."""

    round_ends: tuple[tuple[int, float], ...]  # samples so far, seconds since the epoch began
    complete: bool  # the last entry is the end of the epoch
    pruned: bool
    batches: int
    wait_share: float
    starved_share: float  # of the steady time, spent waiting for a batch that was not yet made
    cold_first_batch_s: float  # with new workers
    first_batch_s: float
    shutdown_s: float
    pool_cpu_share: float  # CPU time in workers' native thread pools, over their own
    had_head_start: bool = False  # the queues filled during warm-up, and lasted through the window
    odd_labels: tuple[OddLabel, ...] = ()


@dataclass(frozen=True)
class EpochReport:
    samples: int  # without the copies in thinned batches
    batches: int
    reads: int  # items taken from the dataset, whether or not their batch was delivered
    steps: int
    complete: bool
    stepped_short_batch: bool
    wait_share: float
    largest_batch_bytes: int
    pool_cpu_share: float
    device_bytes: int | None
    optimizer_stepped: bool = True
    has_optimizer: bool = True
    last_step_s: float = 0.0
    distinct_samples: int = 0  # read by this process so far, where the workload has a population
    doubt: "NonFinite | None" = None  # not certain to harm the real run
    outlasting_batches: int = 0  # that it still had once another rank's stream had ended
    spawn_s: float = 0.0  # before it, to start workers that are not forked
    odd_labels: tuple[OddLabel, ...] = ()


@dataclass(frozen=True)
class Load:
    """How long one process took to read and collate a batch."""

    samples: int
    wall_s: float
    cpu_s: float = 0.0
    loader: int = 0


@dataclass(frozen=True)
class Lengths:
    """The lengths of some samples. An axis is a dimension of one field, as in ``[0]:1``."""

    indices: tuple[int | None, ...]  # None in a stream
    by_axis: dict[str, list[int]]
    column: str | None = None  # a list in the dataset by which the longest were among these
    is_rough: bool = False  # that list ranks too roughly to rule out a longer sample


@dataclass(frozen=True)
class Fingerprint:
    """A hash of each field of one sample."""

    rank: int
    worker: int | None
    position: int  # among this process's reads in this epoch
    index: int | None
    seeded: bool
    fields: dict[str, int]


@dataclass(frozen=True)
class Mutation:
    """Reading a sample changes what the next read of it gives."""

    index: int
    effect: str  # the field that changes, or the error that a second read raises
    location: str | None
    fields: frozenset[str] = frozenset()  # all that change


@dataclass(frozen=True)
class NonFinite:
    """A NaN or an infinity. Without a ``field``, every value of the batch was finite."""

    rank: int
    spoilt: str | None  # "loss" or "weights"; None if there was no step to try it on
    batch: tuple[int, ...]
    index: int | None = None
    field: str | None = None
    is_first_step: bool = False


@dataclass(frozen=True)
class LongSample:
    index: int
    length: int
    next_length: int  # of the others in its batch


@dataclass(frozen=True)
class Pause:
    """The rank waits until the supervisor has read its memory and answered."""

    reads: int
    pinned_bytes: int
    device_bytes: int
    children: dict[int, str] = field(default_factory=dict)  # their names, by process id
    is_alone: bool = False  # the other ranks do not pause
    epochs_ended: int = 0  # if a script's epoch has just ended
    queued_bytes: int = 0  # in batches from workers, for a system that cannot read shared memory


@dataclass(frozen=True)
class BadSample:
    """Noted by the process in which the dataset or collate raised."""

    rank: int
    worker: int | None
    index: int | None
    batch: tuple[Any, ...]
    raised: Raised
    in_collate: bool = False
    oddity: str = ""  # how the sample differs from the rest of its batch
    loader: int = 0
    is_restarting: bool = False  # as in ProcessState
    file: str | None = None
    odd_label: OddLabel | None = None  # in place of an error: a note outlasts a later crash


@dataclass(frozen=True)
class RankError:
    """An exception that reached the trainer."""

    rank: int
    raised: Raised
    phase: Phase
    short_batch: int | None = None  # the size of the batch, if it was a short one
    uneven_ranks: bool = False  # this rank's stream ended before the others'
    recovered: bool = False  # the process can take further requests
    stepped_indices: tuple[int, ...] = ()  # of the last few batches that got a step
    long_sample: LongSample | None = None  # in the batch on which memory ran out


@dataclass(frozen=True)
class Refused:
    """A UsageError that arose in another process."""

    message: str
    remedy: str
    user_traceback: str
    is_held_back: bool = False  # by a guard
    location: str | None = None
    may_be_ours: bool = False


@dataclass(frozen=True)
class ScriptEnded:
    """The script left its training loop."""

    steps: int
    facts: ScriptFacts | None = None  # with the number of batches that it took


@dataclass(frozen=True)
class Fitted:
    """In place of a Workload: what the next launch is to assume about the data."""

    assumed: dict[str, Any]
