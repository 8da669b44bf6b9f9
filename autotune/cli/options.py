"""The options that describe a job, which `profile` and `check` share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand, TyperGroup

from autotune.core.errors import UsageError
from autotune.core.yaml_text import Document, typed

CommandT = TypeVar("CommandT", bound=Callable[..., None])
_CODE, _STEP, _RUN = "Your code", "The training step", "Your training run, and time limits"
_KNOBS, _SWITCHES = "Loader settings", "Loader settings that are on or off"
_GUARDS = "Files and network access during trials"
_SCRIPT, _RANKS = "For a training command after --", "Several GPUs and nodes, as in torchrun"


def _option(flag: str, metavar: str, panel: str, text: str, kind: Any = str) -> tuple[str, Any]:
    """Declare an option. Its value stays text, for the Job to validate as it does a file's."""
    shown: dict[str, Any] = {"help": text, "rich_help_panel": panel, "show_default": False}
    info = typer.Option(flag, metavar=metavar or None, **shown)
    name = flag.partition("/")[0].removeprefix("--").replace("-", "_")
    return name, Annotated[kind | None, info]


def _switch(name: str, panel: str, text: str) -> tuple[str, Any]:
    return _option(f"--{name}/--no-{name}", "", panel, text, bool)


_JOB_OPTIONS = dict(
    [
        _option("--arg", "KEY=VALUE", _CODE, "An argument for TARGET. Repeatable.", list[str]),
        _option("--model", "NAME", _CODE, "resnet50, timm:NAME, hf:NAME or module:object."),
        _option("--model-arg", "KEY=VALUE", _CODE, "An argument for the model.", list[str]),
        _option("--step", "MODULE:FN", _CODE, "step(model, batch), returning the loss."),
        _option("--collate", "MODULE:FN", _CODE, "The collate function."),
        _option("--transform", "MODULE:FN", _CODE, "Passed as the dataset's transform."),
        _option("--device", "NAME", _STEP, "cuda, cuda:1, cpu... Default: a GPU, if any."),
        _option("--precision", "NAME", _STEP, "fp32 (default), tf32, bf16 or fp16."),
        _option("--optimizer", "NAME", _STEP, "adamw (default), adam or sgd."),
        _switch("channels-last", _STEP, "Use the channels-last layout."),
        _switch("compile", _STEP, "Use torch.compile."),
        _option(
            "--batch-size", "N", _KNOBS, "One value (64), a list (16,32) or a range (16..256)."
        ),
        _option("--num-workers", "N", _KNOBS, "One value, a list or a range. Default: search."),
        _option("--prefetch-factor", "N", _KNOBS, "One value, a list or a range. Default: search."),
        _option("--effective-batch-size", "N", _KNOBS, "Accumulate gradients over N samples."),
        _option("--start-method", "NAME", _KNOBS, "fork, spawn or forkserver."),
        _switch("pin-memory", _SWITCHES, "Use only this value. Default: search."),
        _switch("persistent-workers", _SWITCHES, "Use only this value. Default: search."),
        _switch("any-order", _SWITCHES, "Try in_order=False, which reorders batches."),
        _option("--epochs", "N", _RUN, "Epochs that memory must last. Default: 100."),
        _option("--max-steps", "N", _RUN, "The run's optimizer steps, in place of --epochs."),
        _option("--steps-per-epoch", "N", _RUN, "For an IterableDataset with no length."),
        _option("--max-memory", "SIZE", _RUN, "Host memory the run may use, such as 8GiB."),
        _option("--budget", "TIME", _RUN, "The longest this command may take, such as 5m."),
        _option("--hang-timeout", "TIME", _RUN, "Report a hang after this long without progress."),
        _option("--loader", "FILE:LINE", _SCRIPT, "Which of several training loaders to tune."),
        _switch("whole-run", _SCRIPT, "Also rehearse the script's validation and checkpoints."),
        _switch("relaunch", _SCRIPT, "Only watch the script, and launch it for each setting."),
        _option("--allow-write", "PATH", _GUARDS, "Let trials change this. Repeatable.", list[str]),
        _switch("write-guard", _GUARDS, "Keep trials from changing your files."),
        _option(
            "--allow-network",
            "HOST",
            _GUARDS,
            "Let trials send anything to this HOST or HOST:PORT. Repeatable.",
            list[str],
        ),
        _option("--nproc-per-node", "N", _RANKS, "Training processes on each node."),
        _option("--nnodes", "N", _RANKS, "Number of nodes. Run the same command on each."),
        _option("--node-rank", "N", _RANKS, "This node's number, from 0."),
        _option("--rdzv-endpoint", "HOST:PORT", _RANKS, "The address of node 0."),
    ]
)


def with_job_options(command: CommandT) -> CommandT:
    """Show Typer the job options in place of the command's ``**options``."""
    signature = inspect.signature(command, eval_str=True)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _JOB_OPTIONS.items()
    ]
    command.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    command.__annotations__ = {p.name: p.annotation for p in own + shared}
    return command


def _arguments(pairs: list[str] | None, flag: str) -> dict[str, Any] | None:
    arguments: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (equals and key):
            raise UsageError(f"{flag} '{pair}' is not KEY=VALUE.", f"Write {flag} root=data/train.")
        if key in arguments:
            raise UsageError(f"{flag} {key} is given twice.", "Keep one of them.")
        is_list_or_quoted = value[:1] + value[-1:] in ("[]", '""', "''") and len(value) > 1
        name = f"{flag} {key}"
        arguments[key] = Document.parse(value, name).data if is_list_or_quoted else typed(value)
    return arguments or None


def job_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under the names that a file's job block uses."""
    keys = {name: value for name, value in options.items() if value != []}
    keys["args"] = _arguments(keys.pop("arg", None), "--arg")
    keys["model_args"] = _arguments(keys.pop("model_arg", None), "--model-arg")
    return keys


class _WithoutFlagTypes:
    """Typer would show ``<bool>`` beside each flag, as if it took a value."""

    def get_params(self, context: Any) -> Any:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class Subcommand(_WithoutFlagTypes, TyperCommand):
    pass


class TopLevelCommand(_WithoutFlagTypes, TyperGroup):
    pass
