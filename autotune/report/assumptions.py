"""What was assumed about the data, one line each."""

from collections.abc import Iterator

from autotune.core.assumed import VOID_LABEL, Assumed, classes_argument
from autotune.core.job import Job
from autotune.core.units import counted

_LAYOUTS = {
    "channels-last": "images have their channels last, and the step reorders them",
    "no-channel-axis": "images have no channel axis, and the step adds one",
}
_CLASS_SOURCES = {
    "dataset": "as the dataset lists",
    "samples": "by the labels of all samples",
    "guess": "guessed from the samples that were read (or give {option})",
    None: "as the file says",
}
_LOSSES = {"binary-cross-entropy": "binary cross-entropy", "mse": "mean squared error"}


def assumptions(job: Job) -> list[str]:
    if not (assumed := job.assumed):
        return []
    option = f"--model-arg {classes_argument(job.model_library)}=N"
    return [*_model(assumed, option), *_loading(assumed), *_step(assumed)]


def _model(assumed: Assumed, option: str) -> Iterator[str]:
    if assumed.architecture:
        yield f"each sample has one label, so the model is an {assumed.architecture}"
    if assumed.loss in _LOSSES:
        outputs = f"{counted(assumed.num_classes, 'output')} and " if assumed.num_classes else ""
        yield f"targets are not class numbers, so {outputs}{_LOSSES[assumed.loss]} (or give --step)"
    elif assumed.num_classes:
        source = _CLASS_SOURCES[assumed.classes_from].format(option=option)
        yield f"{assumed.num_classes:,} classes, {source}"
    if assumed.channels:
        yield f"the model takes {counted(assumed.channels, 'channel')}, as the images have"
    if assumed.image_size:
        yield f"the model is built for images of {assumed.image_size} pixels"


def _loading(assumed: Assumed) -> Iterator[str]:
    size = assumed.transform_size
    transforms = {
        "crop": f"a random crop to {size} pixels, a flip and normalisation",
        "resize": f"a resize to {size} pixels and normalisation",
        "to-tensor": "no more than conversion to tensors",
    }
    if assumed.transform:
        yield f"PIL images get {transforms[assumed.transform]} (or give --transform)"
    if assumed.collate == "images" and assumed.transform != "crop":
        yield "PIL masks are resized to their images"
    if assumed.collate == "detections":
        yield "a batch is a list of images and a list of targets (or give --collate)"
    if assumed.collate == "tokens":
        yield f"tokens are padded with id {assumed.pad_token_id} to the longest (or give --collate)"


def _step(assumed: Assumed) -> Iterator[str]:
    if assumed.image_key:
        yield f"the image is sample[{assumed.image_key!r}], and its target {assumed.target_key!r}"
    if assumed.image_type:
        yield f"images are {assumed.image_type}, and the step turns them into float32"
    if assumed.image_layout:
        yield _LAYOUTS[assumed.image_layout]
    if assumed.ignore_label is not None:
        yield f"the loss ignores the label {assumed.ignore_label}"
    if assumed.task == "segmentation" and assumed.ignore_label not in (None, VOID_LABEL):
        yield f"the loss ignores {VOID_LABEL} too, unless there are more classes"
    if assumed.labels_are_inputs:
        yield "there are no labels, so the model learns to predict input_ids"
