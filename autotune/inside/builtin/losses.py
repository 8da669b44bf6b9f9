"""The default step: the loss of a model on a batch, for the usual shapes of both."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from autotune.frameworks import lightning

_LABEL_NAMES = ("labels", "label", "targets", "target", "y")
_PREDICTION_NAMES = ("logits", "out")


class DefaultStep:
    def __init__(self, model: torch.nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters
        self._parameters = list(parameters)
        self._own_step = lightning.own_step(model)
        self._takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._label_parameter = next((n for n in _LABEL_NAMES if n in self._parameters[1:]), None)

    def __call__(self, model: Any, batch: Any) -> torch.Tensor:
        if self._own_step:
            return _loss(self._own_step(batch), None)
        if isinstance(batch, Mapping):
            return self._from_mapping(model, dict(batch))
        if not isinstance(batch, list | tuple):
            return _loss(model(batch), _field(batch, _LABEL_NAMES))
        inputs, labels = batch[0], batch[1] if len(batch) > 1 else None
        keywords = {}
        if self._label_parameter and labels is not None:
            keywords[self._label_parameter] = labels
        if isinstance(inputs, Mapping) and self._accepts(inputs):
            return _loss(model(**inputs, **keywords), labels)
        return _loss(model(inputs, **keywords), labels)

    def _accepts(self, inputs: Mapping[str, Any]) -> bool:
        return self._takes_any_keyword or any(key in self._parameters for key in inputs)

    def _from_mapping(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        label_key = next((name for name in _LABEL_NAMES if name in batch), None)
        labels = batch.get(label_key or "")
        if label_key and label_key not in self._parameters:
            if self._label_parameter:
                batch[self._label_parameter] = batch.pop(label_key)
            elif not self._takes_any_keyword:
                del batch[label_key]
        if self._takes_any_keyword:
            return _loss(model(**batch), labels)
        if self._accepts(batch):
            return _loss(model(**{k: v for k, v in batch.items() if k in self._parameters}), labels)
        inputs = [value for value in batch.values() if isinstance(value, torch.Tensor)]
        return _loss(model(inputs[0] if len(inputs) == 1 else batch), labels)


def _field(holder: Any, names: tuple[str, ...]) -> Any:
    get = holder.get if isinstance(holder, Mapping) else lambda name: getattr(holder, name, None)
    return next((value for value in map(get, names) if isinstance(value, torch.Tensor)), None)


def _own_loss(output: Any) -> Any:
    if isinstance(output, tuple) and output:
        output = output[0]
    if isinstance(output, torch.Tensor):
        return output if output.dim() == 0 else None
    if (loss := _field(output, ("loss",))) is not None:
        return loss.mean()
    parts = list(output.values()) if isinstance(output, Mapping) else []
    all_scalars = parts and all(isinstance(p, torch.Tensor) and p.dim() == 0 for p in parts)
    return sum(parts) if all_scalars else None


def prediction_of(output: Any) -> Any:
    first = output[0] if isinstance(output, list | tuple) else output
    return first if isinstance(first, torch.Tensor) else _field(output, _PREDICTION_NAMES)


def _loss(output: Any, labels: Any) -> torch.Tensor:
    own: torch.Tensor | None = _own_loss(output)
    if own is not None:
        return own
    prediction = prediction_of(output)
    if prediction is None or not isinstance(labels, torch.Tensor):
        raise TypeError("the model returned no loss, and the batch has no labels to compute one")
    if labels.is_floating_point():
        if labels.numel() == prediction.numel():
            labels = labels.reshape(prediction.shape)
        return functional.mse_loss(prediction, labels.to(prediction.dtype))
    if prediction.dim() == 3 and prediction.shape[:2] == labels.shape:  # a class for each token
        return functional.cross_entropy(prediction.flatten(0, 1), labels.flatten().long())
    if labels.dim() == prediction.dim() and labels.dim() > 1 and labels.shape[1] == 1:
        labels = labels.squeeze(1)
    return functional.cross_entropy(prediction, labels.long())
