"""Hugging Face: its models by name, and TrainingArguments' names for the settings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from autotune.core.assumed import ModelKind
from autotune.core.commands import ACCUMULATION
from autotune.core.errors import UsageError, blamed_on_user
from autotune.wire.settings import Handle

PACKAGE, TRAINER_MODULE = "transformers", "transformers.trainer"
ARGUMENT_NAMES = {
    "architecture": "architecture",
    "num_classes": "num_labels",
    "channels": "num_channels",
    "image_size": "image_size",
    "pad_token_id": "pad_token_id",
}
SEQUENCE_CLASSIFIER = "AutoModelForSequenceClassification"
SETTING_NAMES = {
    "batch_size": "per_device_train_batch_size",
    "num_workers": "dataloader_num_workers",
    "pin_memory": "dataloader_pin_memory",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "drop_last": "dataloader_drop_last",
    "gradient_accumulation": "gradient_accumulation_steps",
}


def _config(transformers: ModuleType, name: str, arguments: dict[str, Any]) -> tuple[Any, str]:
    """Return the config, which is all that is fetched, and the name of the architecture."""
    overrides = {key: value for key, value in arguments.items() if key != "architecture"}
    remedy = "Give a model on the Hugging Face Hub, or a folder that holds its config.json."
    with blamed_on_user(f"Reading the config of hf:{name}", remedy):
        config = transformers.AutoConfig.from_pretrained(name, **overrides)
    return config, str(arguments.get("architecture") or next(iter(config.architectures or ()), ""))


def describe(transformers: ModuleType, name: str, arguments: dict[str, Any]) -> ModelKind:
    config, architecture = _config(transformers, name, arguments)
    size = getattr(config, "image_size", None)
    sizing = (size, True) if isinstance(size, int) else ()
    if "ForImageClassification" in architecture:
        return ModelKind("classification", *sizing)
    if architecture.endswith("ForSemanticSegmentation"):
        return ModelKind("segmentation", *sizing)
    ids = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    pad_token_id = next((one for one in ids if isinstance(one, int)), 0)
    kind = ModelKind("text", pad_token_id=pad_token_id)
    if architecture.endswith("ForSequenceClassification"):
        return replace(kind, head="sequence")
    if architecture.endswith("ForTokenClassification"):
        return replace(kind, head="token")
    is_language_model = architecture.endswith(("LM", "LMHeadModel", "ForConditionalGeneration"))
    return replace(kind, head="language") if is_language_model else kind


def build_model(transformers: ModuleType, name: str, arguments: dict[str, Any]) -> Any:
    config, architecture = _config(transformers, name, arguments)
    if not hasattr(transformers, architecture):
        raise UsageError(
            f"transformers has no architecture '{architecture}' for hf:{name}.",
            "Name one, as in --model-arg architecture=AutoModelForCausalLM.",
        )
    builder = getattr(transformers, architecture)
    with blamed_on_user(f"Building hf:{name}", "Check each --model-arg."):
        return getattr(builder, "from_config", builder)(config)


def stop_uploads(arguments: Any) -> None:
    """If these are TrainingArguments, have their Trainer leave the Hub alone."""
    if getattr(arguments, "push_to_hub", None) is True:  # on a model, it is a method
        arguments.push_to_hub = False


def validation_interval(trainer: Any) -> int | None:
    """An eval_steps under 1 is a share of the run, and so goes by the epoch."""
    arguments = getattr(trainer, "args", None)
    if not (arguments and hasattr(arguments, "push_to_hub")):
        return None
    strategy = getattr(arguments, "eval_strategy", None) or arguments.evaluation_strategy
    steps = int(arguments.eval_steps or 0) if strategy == "steps" else 0
    return steps * int(arguments.gradient_accumulation_steps)


def hasten(trainer: Any, batches: int, saves: bool) -> None:
    """If this is a Trainer, have it evaluate and save within this number of batches."""
    state, arguments = getattr(trainer, "state", None), getattr(trainer, "args", None)
    if not (state and arguments and hasattr(arguments, "push_to_hub")):
        return
    arguments.eval_delay = 0
    steps = max(1, batches // arguments.gradient_accumulation_steps)
    for name in ("eval_steps", "save_steps") if saves else ("eval_steps",):
        owner = state if hasattr(state, name) else arguments  # which it is depends on the version
        if (getattr(owner, name, None) or 0) > steps:
            setattr(owner, name, steps)


def is_trainer(value: Any) -> bool:
    return any(kind.__module__ == TRAINER_MODULE for kind in type(value).__mro__)


def evaluate_each_epoch(trainer: Any) -> bool:
    """Bring forward an evaluation that would only follow the training. Say if there was one."""
    if not (is_trainer(trainer) and trainer.args.do_eval and trainer.eval_dataset is not None):
        return False
    if getattr(trainer.args, "eval_strategy", None) != "no":
        return False
    trainer.args.eval_strategy = type(trainer.args.eval_strategy)("epoch")
    return True


def handles(running: Iterable[Any]) -> Iterator[Handle]:
    if (trainer := next(filter(is_trainer, running), None)) is None:
        return
    builds_loader = type(trainer).get_train_dataloader.__module__ == TRAINER_MODULE
    for setting, name in SETTING_NAMES.items():
        if not (builds_loader or setting == ACCUMULATION):
            continue
        is_stated = getattr(trainer.args, name, None) is not None
        yield Handle(
            setting, "code", (name,), callee=type(trainer.args).__name__, is_stated=is_stated
        )
