"""torchvision: its models by name."""

import inspect
from types import ModuleType
from typing import Any

from autotune.core.assumed import ModelKind
from autotune.core.errors import UsageError, blamed_on_user, suggest

PACKAGE = "torchvision"
ARGUMENT_NAMES = {"num_classes": "num_classes", "image_size": "image_size"}
_SEGMENTATION_SIZE, _INCEPTION_SIZE = 480, 299


def _builder(torchvision: ModuleType, name: str) -> Any:
    models = torchvision.models
    if name.lower() not in models.list_models():
        otherwise = "Give a name from torchvision.models.list_models(), or module:object."
        remedy = suggest(name.lower(), models.list_models(), otherwise)
        raise UsageError(f"torchvision has no model '{name}'.", remedy)
    return models.get_model_builder(name)


def describe(torchvision: ModuleType, name: str, arguments: dict[str, Any]) -> ModelKind:
    family = _builder(torchvision, name).__module__.split(".")[2]
    kinds = {
        "detection": ModelKind("detection"),
        "segmentation": ModelKind("segmentation", _SEGMENTATION_SIZE),
        "optical_flow": ModelKind("other"),
        "inception": ModelKind("classification", _INCEPTION_SIZE),
        "vision_transformer": ModelKind("classification", is_size_fixed=True),
    }
    return kinds.get(family, ModelKind("classification"))


def build_model(torchvision: ModuleType, name: str, arguments: dict[str, Any]) -> Any:
    builder = _builder(torchvision, name)
    no_downloads = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        no_downloads["weights_backbone"] = None
    with blamed_on_user(f"Building {name}", "Check each --model-arg."):
        return builder(**no_downloads | arguments)
