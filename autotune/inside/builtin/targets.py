"""Turning TARGET into a loader."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune import presets
from autotune.core.assumed import Assumed
from autotune.core.errors import UsageError, blamed_on_user
from autotune.core.job import Job
from autotune.frameworks import lightning, webdataset
from autotune.inside.builtin.models import library
from autotune.inside.builtin.user_code import build, is_factory, make_callable, resolve
from autotune.inside.hooks.follower import follower
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.loader.base import Loader
from autotune.inside.loader.wrap import Wrapper, wrap, wrap_subclass, wrapper_of
from autotune.inside.patching import around
from autotune.wire.heartbeat import HeartbeatFile

_DEFAULT_IMAGE_SIZE = 224
_TRANSFORM_NAMES = (
    *("transform", "transforms", "img_transform", "image_transform", "tfm", "tfms"),
    *("augmentation", "augmentations", "augs"),
)


@dataclass(frozen=True)
class Target:
    built: Any  # what TARGET gave
    template: TorchLoader
    is_own: bool  # the user built the loader, and not only its dataset
    parameter: inspect.Parameter | None  # for a transform, unless --arg fills it
    wrapper: Wrapper | None = None
    attribute: str | None = None  # for a transform, if there is no such parameter

    @property
    def transforms_in_collate(self) -> bool:
        return isinstance(self.template.collate_fn, presets.TransformAndCollate)

    @property
    def takes_transform(self) -> bool:
        return self.parameter is not None

    @property
    def needs_transform(self) -> bool:
        return bool(self.parameter and self.parameter.default is self.parameter.empty)

    @property
    def location(self) -> str | None:
        """Where the user built the loader."""
        state = follower.loaders.get(self.template)
        return state.site.location if state and self.is_own else None

    def loader(self, heartbeats: HeartbeatFile, ranks: int) -> Loader:
        with blamed_on_user("Preparing the loader"):
            if self.wrapper:
                return self.wrapper.loader(heartbeats, ranks > 1)
            if self.is_own:
                return wrap_subclass(self.template, heartbeats, splits_among_ranks=ranks > 1)
            return wrap(self.template, heartbeats, is_own=False, splits_among_ranks=ranks > 1)


def load_target(job: Job) -> Target:
    assert job.target is not None
    built, parameter, attribute = _build(job, job.target)
    left_over = _transform(job) if job.transform and not (parameter or attribute) else None
    collate = make_callable(job.collate, "collate") if job.collate else None
    collate = collate or assumed_collate(job.assumed or Assumed())
    with blamed_on_user(f"Preparing {job.target}"):
        own = built
        if lightning.is_data_module(built):
            own = lightning.training_loader(built, job.target, DataLoader)
        wrapper = wrapper_of(own)
        own = wrapper.inner if wrapper else own
        if isinstance(own, DataLoader):
            loader, is_own = own, True
            loader.collate_fn = collate or loader.collate_fn
        else:
            _require_dataset(own, job.target)
            size = None if webdataset.forms_batches(own) else 1
            loader, is_own = DataLoader(own, size, collate_fn=collate), False
    if left_over and loader.batch_sampler is None:
        raise UsageError(
            f"{job.target} forms its own batches, and has no transform argument or attribute.",
            "Apply the transform in the dataset.",
        )
    if left_over:
        loader.collate_fn = presets.TransformAndCollate(left_over, loader.collate_fn)
    return Target(built, loader, is_own, parameter, wrapper, attribute)


def note_where_loaders_are_built() -> None:
    def init(own: Any, loader: TorchLoader, /, *arguments: Any, **keywords: Any) -> None:
        own(loader, *arguments, **keywords)
        follower.built(loader)

    follower.start()
    around(DataLoader, "__init__", init)


def _build(job: Job, spec: str) -> tuple[Any, inspect.Parameter | None, str | None]:
    """Build the target with its transform. Also return the parameter or attribute that takes it."""
    found, arguments = resolve(spec, "target"), dict[str, Any](job.args)
    parameter, transform = _transform_parameter(found), _transform(job)
    name = parameter.name if parameter else "transform"
    if job.transform and name in arguments:
        raise UsageError("The transform is given twice.", f"Drop --arg {name}.")
    if parameter and arguments.get(name) is None:
        is_missing = parameter.default is parameter.empty and name not in arguments
        if transform is None and is_missing:
            if not job.model_library or (job.assumed and not job.assumed.transform):
                raise UsageError(f"{spec} needs a transform.", "Pass --transform MODULE:FN.")
            arguments[name] = presets.unchanged
        elif transform is not None:
            arguments[name] = transform
        return build(spec, arguments, "target"), parameter, None
    built = build(spec, arguments, "target")
    attribute = next((one for one in _TRANSFORM_NAMES if hasattr(built, one)), None)
    if transform is not None and attribute:
        setattr(built, attribute, transform)
    return built, None, attribute


def _transform_parameter(found: Any) -> inspect.Parameter | None:
    try:
        parameters = inspect.signature(found).parameters if is_factory(found) else None
    except (TypeError, ValueError):
        return None
    return next((parameters[n] for n in _TRANSFORM_NAMES if parameters and n in parameters), None)


def _transform(job: Job) -> Any:
    if job.transform:
        return make_callable(job.transform, "transform")
    assumed = job.assumed
    if assumed and assumed.transform == "crop" and not assumed.collate:
        library("torchvision", "The default image transform")
        return presets.image_transform(image_size(assumed))
    return None


def image_size(assumed: Assumed) -> int:
    return assumed.transform_size or _DEFAULT_IMAGE_SIZE


def assumed_collate(assumed: Assumed, in_collate: bool = False) -> Any:
    """With ``in_collate``, it also applies the transform that the dataset would be given."""
    if assumed.collate == "tokens":
        return presets.PadTokens(assumed.pad_token_id or 0)
    if assumed.collate == "detections":
        return presets.collate_detections
    if assumed.collate or (in_collate and assumed.transform):
        library("torchvision", "The default image transform")
        crop, arrays = assumed.transform == "crop", assumed.collate == "arrays"
        return presets.CollateImages(image_size(assumed), crop, arrays)
    return None


def _require_dataset(target: Any, name: str) -> None:
    if isinstance(target, IterableDataset):
        return
    kind = type(target).__name__
    if isinstance(target, dict) and 0 not in target:
        keys = ", ".join(map(str, list(target)[:5]))
        raise UsageError(
            f"{name} is a {kind} with the keys {keys}, not one dataset.",
            "Name a function that returns the training split.",
        )
    if hasattr(target, "__getitem__") and hasattr(target, "__len__"):
        if not isinstance(target, str):
            return
    elif isinstance(target, Iterator) or hasattr(target, "__iter__"):
        raise UsageError(
            f"{name} is a {kind}, which a DataLoader cannot read.",
            "Make it a subclass of torch.utils.data.IterableDataset.",
        )
    raise UsageError(
        f"{name} is a {kind}, not a dataset.",
        "Name an object with __len__ and __getitem__, an IterableDataset or a DataLoader.",
    )
