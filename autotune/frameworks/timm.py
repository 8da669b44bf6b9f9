"""timm: its models by name, and the flags of its train.py."""

from types import ModuleType
from typing import Any

from autotune.core.assumed import ModelKind
from autotune.core.errors import UsageError, blamed_on_user, suggest

PACKAGE = "timm"
ARGUMENT_NAMES = {"num_classes": "num_classes", "channels": "in_chans", "image_size": "img_size"}
SETTING_NAMES = {
    "batch_size": "--batch-size",
    "num_workers": "--workers",
    "pin_memory": "--pin-mem",
    "gradient_accumulation": "--grad-accum-steps",
}
ALWAYS_ON = ("persistent_workers", "drop_last")


def describe(timm: ModuleType, name: str, arguments: dict[str, Any]) -> ModelKind:
    if ":" in name:  # hf-hub: and local-dir: name their own
        return ModelKind("classification")
    if not timm.is_model(name):
        remedy = suggest(name, timm.list_models(), "Give a name from timm.list_models().")
        raise UsageError(f"timm has no model '{name}'.", remedy)
    with blamed_on_user(f"Looking up timm:{name}", "Give a name from timm.list_models()."):
        config = timm.get_pretrained_cfg(name)
    if not config:
        return ModelKind("classification")
    return ModelKind("classification", config.input_size[-1], config.fixed_input_size)


def build_model(timm: ModuleType, name: str, arguments: dict[str, Any]) -> Any:
    describe(timm, name, arguments)
    with blamed_on_user(f"Building timm:{name}", "Check each --model-arg."):
        return timm.create_model(name, **{"pretrained": False} | arguments)
