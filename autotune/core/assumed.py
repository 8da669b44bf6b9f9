"""What dltune assumed, to fit a named model to the user's data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from autotune.core.schema import Sparse

Task = Literal["classification", "segmentation", "detection", "text", "other"]
Loss = Literal["cross-entropy", "binary-cross-entropy", "mse"]
MAX_CLASSES = 250_000  # a label beyond this is a broken one, and no class
IGNORED_LABEL, VOID_LABEL = -100, 255  # by torch's losses, and in masks
_FULL_INTEGERS = (VOID_LABEL, 65_535)
_Count = Annotated[int, Field(ge=1)]


@dataclass(frozen=True)
class ModelKind:
    """What is known of a named model before it is built."""

    task: Task
    image_size: int = 224  # that it is usually trained at
    is_size_fixed: bool = False
    pad_token_id: int = 0
    head: Literal["sequence", "token", "language", "other"] = "other"  # of a text model


class Assumed(Sparse):
    # The model.
    architecture: str | None = None
    num_classes: _Count | None = None
    # The dataset's list, a read of every sample, or a guess from some. None if it was typed.
    classes_from: Literal["dataset", "samples", "guess"] | None = None
    channels: _Count | None = None
    image_size: _Count | None = None
    # Loading.
    transform: Literal["crop", "resize", "to-tensor"] | None = None
    transform_size: _Count | None = None
    collate: Literal["images", "arrays", "detections", "tokens"] | None = None
    pad_token_id: int | None = None
    # The step.
    task: Task | None = None
    image_key: str | None = None
    target_key: str | None = None
    image_type: str | None = None
    image_layout: Literal["channels-last", "no-channel-axis"] | None = None
    loss: Loss | None = None
    ignore_label: int | None = None
    labels_are_inputs: bool | None = None


def could_be_a_class(label: float) -> bool:
    return 0 <= label < MAX_CLASSES and label == int(label)


def is_marker(label: float, labels: Iterable[float]) -> bool:
    """Whether it looks like a mark for "no label": negative, or 255 far from all the others."""
    if label in _FULL_INTEGERS:
        return not any(label / 2 < other < label * 2 and other != label for other in labels)
    return -MAX_CLASSES < label < 0 and label == int(label)


def classes_argument(library: str | None) -> str:
    """Return the --model-arg that gives a named model's number of classes."""
    return "num_labels" if library == "hf" else "num_classes"
