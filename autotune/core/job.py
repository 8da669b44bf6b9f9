"""What the user asked for: one field per option."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from autotune.core import shell, units
from autotune.core.assumed import Assumed
from autotune.core.schema import Model, WithVariables, validate
from autotune.core.secrets.leaves import KeyPath, value_at
from autotune.core.secrets.masking import remember_those_in
from autotune.core.units import BadValue, Knob
from autotune.wire.heartbeat import MAX_WORKERS
from autotune.wire.secret_names import MASK

_CODE = ("target", "args", "model", "model_args", "step", "collate", "transform")
_FOR_TARGETS_ONLY = (
    *_CODE,
    *("assumed", "device", "precision", "optimizer", "channels_last", "compile"),
)
# Keys that hold free text, and so may hold a secret. Only trials need them.
TEXT_KEYS = (*_CODE, "command", "device", "allow_write", "allow_network", "rdzv_endpoint")
_FOR_SCRIPTS_ONLY = ("whole_run", "relaunch")  # `loader` also says where a TARGET's settings go
_FOR_ONE_LAUNCH, _ALWAYS_STORED = ("node_rank", "rdzv_endpoint"), {"precision", "optimizer"}
_LIVE = "<live "
_ALIASES = {"float32": "fp32", "32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_HOST = re.compile(r"(\w[\w-]*(?:\.[\w-]+)*\.?|\[[^\]]+\])(?::([0-9]{1,5}))?")
_PORTS = range(1, 65536)


def _word(value: object) -> str:
    word = str(value).strip().lower()
    return _ALIASES.get(word, word)


def _words(command: object) -> object:
    if not isinstance(command, str):
        return command
    try:
        return shell.split(command)
    except ValueError as error:
        remedy = "Quote words as in a shell, or write them as a list."
        raise BadValue(str(error).lower(), remedy) from None


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise BadValue(f"'{value}' is not a number", "Write a whole number.")
    return value


def _is_ipv6(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(ipaddress.IPv6Address(text))
    return False


def _is_host(text: str) -> bool:
    found = _HOST.fullmatch(text)
    if not found or (found[2] and int(found[2]) not in _PORTS):
        return False
    return _is_ipv6(found[1][1:-1]) if text.startswith("[") else not found[1].isdecimal()


def _authority(url: str) -> str:
    """Return a URL's host and port, without the user and password."""
    return re.split(r"[/?#]", url.split("://", 1)[-1])[0].rpartition("@")[2]


def _host(text: str) -> str:
    if text == "*" or text.startswith("/"):  # any host, or a Unix socket
        return text
    if _is_host(text) or text == MASK:  # as in a record, or for a variable that is not set
        return text
    if _is_ipv6(text):
        raise BadValue(f"'{text}' needs brackets", f"Write [{text}], with any :PORT after them.")
    if text.startswith(("s3://", "gs://", "az://", "hf://")):
        raise BadValue(
            "that names a store, not a host", "Give the host from the `held-back` finding."
        )
    if _is_host(host := _authority(text)) and not re.fullmatch(r"[\d.]+/\d+", text):
        raise BadValue("that is a URL", f"Give only its host: {host}.")
    raise BadValue(
        f"'{text}' is not HOST or HOST:PORT",
        "Give one at a time, like example.com, 10.0.0.5:9000 or [::1]:80.",
    )


def _plain_data(value: Any) -> Any:
    """Return data that YAML can hold, which unlike JSON has numbers as keys."""
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {key: _plain_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain_data, value))
    if not isinstance(value, str | int | float | None):
        raise BadValue(f"a {type(value).__name__} cannot be stored", "Use text, numbers and lists.")
    return value


Arguments = dict[str, Annotated[Any, BeforeValidator(_plain_data)]]
Word = BeforeValidator(_word)
Whole = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(_not_a_boolean), Field(ge=1)]
StartMethod = Annotated[Literal["fork", "spawn", "forkserver"], Word]
Choices = Annotated[Knob, PlainValidator(Knob.parse), PlainSerializer(Knob.plain)]
Bytes = Annotated[int, PlainValidator(units.parse_size), PlainSerializer(units.exact_size)]
Words = Annotated[list[str], BeforeValidator(_words), Field(min_length=1)]
OneOrMore = BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
Paths = Annotated[list[str], OneOrMore]
Hosts = Annotated[list[Annotated[str, AfterValidator(_host)]], OneOrMore]
Seconds = Annotated[
    float, PlainValidator(units.parse_duration), PlainSerializer(units.exact_duration)
]


class Job(WithVariables):
    target: str | None = None
    command: Words | None = None
    args: Arguments = Field(default_factory=dict)
    model: str | None = None
    model_args: Arguments = Field(default_factory=dict)
    step: str | None = None
    collate: str | None = None
    transform: str | None = None
    assumed: Assumed | None = None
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
    any_order: bool = False
    effective_batch_size: Positive | None = None
    epochs: Positive = 100
    max_steps: Positive | None = None
    steps_per_epoch: Positive | None = None
    max_memory: Bytes | None = None
    budget: Seconds | None = None
    hang_timeout: Seconds | None = None
    start_method: StartMethod | None = None
    loader: str | None = None
    allow_write: Paths = Field(default_factory=list)
    write_guard: bool = True
    allow_network: Hosts = Field(default_factory=list)
    whole_run: bool | None = None
    relaunch: bool = False
    nproc_per_node: Positive | None = None
    nnodes: Positive = 1
    node_rank: Whole | None = None
    rdzv_endpoint: str | None = None

    model_config = Model.model_config | {"protected_namespaces": ()}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Job:
        for name in ("batch_size", "prefetch_factor"):
            knob = getattr(self, name)
            if knob and knob.low < 1:
                raise BadValue("0 is too small", "Use 1 or more.", name)
        if self.num_workers and self.num_workers.high > MAX_WORKERS:
            raise BadValue("that is too many", f"Use at most {MAX_WORKERS}.", "num_workers")
        if self.num_workers and self.num_workers.high == 0:
            refuse_worker_settings(self, ("persistent_workers", "prefetch_factor"))
        if self.max_steps and "epochs" in self.given():
            raise BadValue("the run's length is given in epochs too", "Drop one.", "max_steps")
        if self.node_rank is not None and self.node_rank >= self.nnodes > 1:
            raise BadValue(f"there are {self.nnodes} nodes", "Count them from 0.", "node_rank")
        if (self.effective_batch_size or 0) % self.ranks:
            problem = f"it cannot be split evenly among {self.ranks} ranks"
            raise BadValue(problem, f"Use a multiple of {self.ranks}.", "effective_batch_size")
        return self

    @pydantic.model_validator(mode="after")
    def _one_mode(self) -> Job:
        for name in self.non_default():
            if self.command and name in _FOR_TARGETS_ONLY:
                raise BadValue("a script decides this itself", "Drop it, or the command.", name)
            if self.target and name in _FOR_SCRIPTS_ONLY:
                raise BadValue("it applies only to a script", "Drop it.", name)
            if name in ("step", "model_args", "assumed") and not self.model:
                raise BadValue("it needs a model", "Name one with --model.", name)
        if self.loader and not re.fullmatch(r".+:\d+", self.loader):
            problem = f"'{self.loader}' is not FILE:LINE"
            raise BadValue(problem, "Write it like train.py:42.", "loader")
        return self

    def with_options(self, options: Mapping[str, Any]) -> Job:
        """Return this job with options laid over it; constructor arguments merge key by key."""
        remember_those_in(options)
        # Each of these two stands in place of the other.
        replaced = {"epochs": "max_steps", "max_steps": "epochs"}
        data = self.given(*(old for new, old in replaced.items() if options.get(new) is not None))
        for name, value in options.items():
            if name in ("args", "model_args") and isinstance(value, Mapping):
                data[name] = {**data.get(name, {}), **value}
            elif value is not None:
                data[name] = value
        before = self.model_dump()
        if "assumed" not in options and any(data.get(n) != (before[n] or None) for n in _CODE):
            data.pop("assumed", None)  # it was about other data, or another model
        job = validate(Job, data, _option_name)
        after = job.model_dump()
        for path, template in self._templates.items():
            if _is_unchanged(before, after, path):
                job._templates[path] = template
        job._unset = {path: error for path, error in self._unset.items() if path in job._templates}
        return job

    def given(self, *excluded: str) -> dict[str, Any]:
        """Return the options that the user stated, including any that equal their default."""
        stated = self.model_dump(include=self.model_fields_set - set(excluded))
        return {name: value for name, value in stated.items() if value not in (None, [], {})}

    def non_default(self, *excluded: str) -> dict[str, Any]:
        """Return the options that differ from their defaults, for comparing two jobs."""
        return self.model_dump(exclude=set(excluded), exclude_defaults=True)

    def stored(self) -> dict[str, Any]:
        """Return what was asked, with the defaults that decide speed and memory spelt out."""
        from_variables = {str(path[0]) for path in self._templates}
        asked = {*self.given(), *from_variables} - set(_FOR_ONE_LAUNCH)
        return self.model_dump(include=asked if "command" in asked else asked | _ALWAYS_STORED)

    @property
    def model_library(self) -> str | None:
        """The library of a named model, which has random weights. None for the user's own."""
        if not self.model or is_live(self.model):
            return None
        prefix, colon, _ = self.model.partition(":")
        return (prefix if prefix in ("timm", "hf") else None) if colon else "torchvision"

    @property
    def is_started_by_run(self) -> bool:
        """Whether the command is `dltune run ... -- SCRIPT`, which applies the file's settings."""
        words = self.command or []
        return "--" in words and words[1:2] == ["run"] and PurePath(words[0]).stem == "dltune"

    @property
    def script_command(self) -> list[str]:
        words = self.command or []
        return words[words.index("--") + 1 :] if self.is_started_by_run else words

    @property
    def ranks_per_node(self) -> int:
        return self.nproc_per_node or 1

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nnodes

    def accumulation(self, batch_size: int | None) -> int:
        """Return how many batches make one optimizer step of --effective-batch-size."""
        if not (self.effective_batch_size and batch_size):
            return 1
        return max(1, self.effective_batch_size // (batch_size * self.ranks))


def _is_unchanged(before: Any, after: Any, path: KeyPath) -> bool:
    """A word of a command counts as the same only if it still follows the same flag."""
    *parents, last = path
    paths = [path, (*parents, last - 1)] if isinstance(last, int) and last else [path]
    return all(value_at(before, one) == value_at(after, one) for one in paths)


def is_live(spec: str | None) -> bool:
    """Whether this stands for an object that was passed from Python, and has no name to import."""
    return bool(spec and spec.startswith(_LIVE))


def live_spec(variable: str) -> str:
    return f"{_LIVE}{variable}>"


def live_name(spec: str) -> str:
    return spec.removeprefix(_LIVE).removesuffix(">")


def refuse_worker_settings(model: Model, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(model, name):
            raise BadValue(
                "it needs workers, and num_workers is 0", "Drop it, or add workers.", name
            )


def _option_name(path: KeyPath) -> str:
    if path[0] in ("target", "command"):
        return str(path[0]).upper()
    return "--" + str(path[0]).replace("_", "-").replace("args", "arg")


def differing_options(one: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    return " and ".join(sorted(key for key in {*one, *other} if one.get(key) != other.get(key)))
