"""The step of a named model: it converts each batch as was assumed, on the device."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from autotune.core.assumed import MAX_CLASSES, Assumed
from autotune.inside.builtin.losses import DefaultStep, prediction_of

_IGNORED = -100


def fields(batch: Any, assumed: Assumed) -> tuple[Any, Any]:
    """Return the images and the targets of a vision batch."""
    if isinstance(batch, Mapping):
        return batch[assumed.image_key], batch[assumed.target_key]
    return batch[0], batch[1]


def as_images(images: torch.Tensor, assumed: Assumed) -> torch.Tensor:
    if assumed.image_layout == "channels-last":
        images = images.movedim(-1, -3)
    elif assumed.image_layout:
        images = images.unsqueeze(-3)
    if assumed.image_type:
        return images / 255 if images.dtype == torch.uint8 else images.float()
    return images


def as_target(target: Any) -> torch.Tensor:
    """Return one tensor with any class axis second, and without an axis of one class."""
    # torch collates a list of numbers into a list of columns.
    stacked: torch.Tensor = torch.stack(target, 1) if isinstance(target, list | tuple) else target
    if stacked.dim() == 4 and stacked.shape[-1] < min(stacked.shape[1:3]):
        stacked = stacked.movedim(-1, 1)
    return stacked.squeeze(1) if stacked.dim() in (2, 4) else stacked


def as_labels(labels: torch.Tensor, assumed: Assumed) -> torch.Tensor:
    """A label above the assumed classes is no fault of the data, so it counts as the last."""
    labels = labels.long()
    if assumed.ignore_label is not None:
        labels = labels.masked_fill(labels == assumed.ignore_label, _IGNORED)
    if not assumed.num_classes:
        return labels
    return torch.where(labels < MAX_CLASSES, labels.clamp(max=assumed.num_classes - 1), labels)


class FittedStep:
    def __init__(self, model: torch.nn.Module, assumed: Assumed) -> None:
        self._assumed, self._default = assumed, DefaultStep(model)
        self._parameters = set(inspect.signature(model.forward).parameters)

    def __call__(self, model: Any, batch: Any) -> torch.Tensor:
        assumed = self._assumed
        if assumed.task == "text":
            return self._default(model, self._text(batch))
        images, target = fields(batch, assumed)
        if assumed.task == "detection":
            targets = [{**one, "labels": as_labels(one["labels"], assumed)} for one in target]
            return self._default(model, ([as_images(one, assumed) for one in images], targets))
        prediction = prediction_of(model(as_images(images, assumed)))
        return self._loss(prediction, as_target(target))

    def _text(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        assumed = self._assumed
        inputs = {key: value for key, value in batch.items() if key in self._parameters}
        if assumed.labels_are_inputs:
            inputs["labels"] = batch["input_ids"].long()
        elif assumed.target_key:
            labels = batch[assumed.target_key]
            if assumed.loss:
                is_class = assumed.loss == "cross-entropy"
                labels = as_labels(labels, assumed) if is_class else labels.float()
            inputs["labels"] = labels
        return inputs

    def _loss(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if prediction.dim() == 4 and prediction.shape[2:] != target.shape[-2:]:
            prediction = functional.interpolate(prediction, target.shape[-2:], mode="bilinear")
        if self._assumed.loss == "cross-entropy":
            # Average over the ignored labels too: a batch of only those would give NaN.
            labels = as_labels(target, self._assumed)
            return functional.cross_entropy(prediction, labels, reduction="none").mean()
        values = target.reshape(prediction.shape).to(prediction.dtype)
        if self._assumed.loss == "mse":
            return functional.mse_loss(prediction, values)
        return functional.binary_cross_entropy_with_logits(prediction, values)
