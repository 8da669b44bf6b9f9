"""What the user asked for: one field per option."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from autotune.schema import BadKey, Model, validate
from autotune.units import Knob, exact_duration, exact_size, parse_duration, parse_size
from autotune.yaml_text import KeyPath

MAX_WORKERS = 1024
_ALIASES = {"float32": "fp32", "32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _word(value: object) -> str:
    word = str(value).strip().lower()
    return _ALIASES.get(word, word)


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"'{value}' is not a number. Write a whole number")
    return value


Word = BeforeValidator(_word)
Whole = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=1)]
StartMethod = Annotated[Literal["fork", "spawn", "forkserver"], Word]
Choices = Annotated[Knob, PlainValidator(Knob.parse), PlainSerializer(Knob.plain)]
Bytes = Annotated[int, PlainValidator(parse_size), PlainSerializer(exact_size)]
Seconds = Annotated[float, PlainValidator(parse_duration), PlainSerializer(exact_duration)]


class Job(Model):
    target: str | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    model: str | None = None
    model_args: dict[str, JsonValue] = Field(default_factory=dict)
    step: str | None = None
    collate: str | None = None
    device: Annotated[str, Word] | None = None
    precision: Annotated[Literal["fp32", "tf32", "bf16", "fp16"], Word] = "fp32"
    optimizer: Annotated[Literal["adamw", "adam", "sgd"], Word] = "adamw"
    channels_last: bool = False
    compile: bool = False
    batch_size: Choices | None = None
    num_workers: Choices | None = None
    prefetch_factor: Choices | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    effective_batch_size: Positive | None = None
    epochs: Positive = 100
    steps_per_epoch: Positive | None = None
    max_memory: Bytes | None = None
    budget: Seconds | None = None
    hang_timeout: Seconds | None = None
    start_method: StartMethod | None = None

    model_config = Model.model_config | {"protected_namespaces": ()}

    @model_validator(mode="after")
    def _consistent(self) -> Job:
        for name in ("batch_size", "prefetch_factor"):
            knob = getattr(self, name)
            if knob and knob.low < 1:
                raise BadKey(name, "0 is too small. Use 1 or more")
        if self.num_workers and self.num_workers.high > MAX_WORKERS:
            raise BadKey("num_workers", f"that is too many. Use at most {MAX_WORKERS}")
        if self.num_workers and self.num_workers.high == 0:
            refuse_worker_settings(self, ("persistent_workers", "prefetch_factor"))
        for name in ("step", "model_args"):
            if getattr(self, name) and not self.model:
                raise BadKey(name, "it needs a model. Name one with --model")
        return self

    def with_options(self, options: Mapping[str, Any]) -> Job:
        """Return this job with options laid over it; constructor arguments merge key by key."""
        data = self.model_dump(exclude_defaults=True)
        for name, value in options.items():
            if name in ("args", "model_args") and isinstance(value, Mapping):
                data[name] = {**data.get(name, {}), **value}
            elif value is not None:
                data[name] = value
        return validate(Job, data, _option_name)

    def stored(self) -> dict[str, Any]:
        """Return what was asked, with the defaults that decide speed and memory spelt out."""
        asked = {"precision", "optimizer", *self.model_dump(exclude_defaults=True)}
        return self.model_dump(include=asked)

    @property
    def ranks_per_node(self) -> int:
        return 1

    @property
    def ranks(self) -> int:
        return 1

    def accumulation(self, batch_size: int | None) -> int:
        """Return how many batches make one optimizer step."""
        if not (self.effective_batch_size and batch_size):
            return 1
        return max(1, self.effective_batch_size // (batch_size * self.ranks))


def refuse_worker_settings(model: Model, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(model, name):
            raise BadKey(name, "it needs workers, and num_workers is 0. Drop it, or add workers")


def _option_name(path: KeyPath) -> str:
    return "--" + str(path[0]).replace("_", "-").replace("args", "arg")
