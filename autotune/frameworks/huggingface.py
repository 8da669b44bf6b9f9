"""Hugging Face: its models by name, and TrainingArguments' names for the settings."""

from types import ModuleType
from typing import Any

from autotune.core.errors import UsageError, blamed_on_user

PACKAGE = "transformers"
SETTING_NAMES = {
    "batch_size": "per_device_train_batch_size",
    "num_workers": "dataloader_num_workers",
    "pin_memory": "dataloader_pin_memory",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "drop_last": "dataloader_drop_last",
    "gradient_accumulation": "gradient_accumulation_steps",
}


def build_model(transformers: ModuleType, name: str, arguments: dict[str, Any]) -> Any:
    """Only the model's config is fetched. ``architecture`` picks another head than its own."""
    overrides = {key: value for key, value in arguments.items() if key != "architecture"}
    remedy = "Give a model on the Hugging Face Hub, or a folder that holds its config.json."
    with blamed_on_user(f"Reading the config of hf:{name}", remedy):
        config = transformers.AutoConfig.from_pretrained(name, **overrides)
    architecture = arguments.get("architecture") or next(iter(config.architectures or ()), "")
    if not hasattr(transformers, architecture):
        raise UsageError(
            f"transformers has no architecture '{architecture}' for hf:{name}.",
            "Name one, as in --model-arg architecture=AutoModelForCausalLM.",
        )
    builder = getattr(transformers, architecture)
    with blamed_on_user(f"Building hf:{name}", "Check each --model-arg."):
        return getattr(builder, "from_config", builder)(config)


def stop_uploads(trainer: Any) -> None:
    if hasattr(getattr(trainer, "args", None), "push_to_hub"):
        trainer.args.push_to_hub = False


def hasten(trainer: Any, batches: int) -> None:
    """If this is a Trainer, have it evaluate and save within so many batches."""
    state, arguments = getattr(trainer, "state", None), getattr(trainer, "args", None)
    if not (state and arguments and hasattr(arguments, "push_to_hub")):
        return
    arguments.eval_delay = 0
    steps = max(1, batches // arguments.gradient_accumulation_steps)
    for name in ("eval_steps", "save_steps"):
        owner = state if hasattr(state, name) else arguments  # which it is depends on the version
        if (getattr(owner, name, None) or 0) > steps:
            setattr(owner, name, steps)
