"""The code that `profile` prints: it builds the loader that the trials used, from a config."""

import inspect
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune.core.job import Job, is_live, live_name
from autotune.frameworks import lightning
from autotune.inside.builtin.targets import Target, image_size
from autotune.inside.builtin.user_code import Key, is_factory, makes_a_callable, module_of, resolve
from autotune.inside.loader.base import Loader


class Snippet:
    def __init__(self, job: Job, target: Target, loader: Loader) -> None:
        self._job, self._target, self._loader = job, target, loader
        self._paths: list[str] = []
        self._imports: list[str] = []

    def lines(self) -> list[str]:
        body = self._rebuild_loader() if self._target.is_own else self._build_loader()
        paths = ["import sys", *self._paths] if self._paths else []
        return [*dict.fromkeys([*paths, *self._imports]), *body]

    def _imported(self, module: str, name: str) -> str:
        self._imports.append(f"from {module} import {name.partition('.')[0]}")
        return name

    def _named(self, spec: str) -> str:
        if is_live(spec):
            return live_name(spec)
        where, _, name = spec.rpartition(":")
        if where.endswith(".py"):
            where, folders = module_of(Path(where))
            self._paths += [f"sys.path.insert(0, {str(folder)!r})" for folder in folders]
        return self._imported(where, name)

    def _callable(self, spec: str, key: Key) -> str:
        name = self._named(spec)
        return f"{name}()" if makes_a_callable(resolve(spec, key)) else name

    def _transform(self) -> str | None:
        job, assumed = self._job, self._job.assumed
        if job.transform:
            return self._callable(job.transform, "transform")
        if assumed and assumed.transform == "crop" and not assumed.collate:
            name = self._imported("autotune.presets", "image_transform")
            return f"{name}({assumed.transform_size})"
        if self._target.needs_transform:
            return self._imported("autotune.presets", "unchanged")
        return None

    def _collate(self) -> str | None:
        collate = self._plain_collate()
        if not self._target.transforms_in_collate:
            return collate
        collate = collate or ("own.collate_fn" if self._target.is_own else None)
        arguments = ", ".join(filter(None, (self._transform(), collate)))
        return f"{self._imported('autotune.presets', 'TransformAndCollate')}({arguments})"

    def _plain_collate(self) -> str | None:
        job, assumed = self._job, self._job.assumed
        if job.collate:
            return self._callable(job.collate, "collate")
        if not (assumed and assumed.collate):
            return None
        sizing = f"{image_size(assumed)}, crop={assumed.transform == 'crop'}"
        name, arguments = {
            "tokens": ("PadTokens", f"({assumed.pad_token_id})"),
            "detections": ("collate_detections", ""),
            "images": ("CollateImages", f"({sizing})"),
            "arrays": ("CollateImages", f"({sizing}, arrays=True)"),
        }[assumed.collate]
        return self._imported("autotune.presets", name) + arguments

    def _build_target(self, variable: str) -> list[str]:
        job, transform = self._job, self._transform()
        assert job.target is not None
        arguments = {key: repr(value) for key, value in job.args.items()}
        if transform and (parameter := self._target.parameter):
            arguments[parameter.name], transform = transform, None
        built = self._named(job.target)
        if is_factory(resolve(job.target, "target")):
            built += f"({', '.join(_keyword(*one) for one in arguments.items())})"
        lines = [] if built == variable else [f"{variable} = {built}"]
        attribute = self._target.attribute
        return (
            [*lines, f"{variable}.{attribute} = {transform}"] if transform and attribute else lines
        )

    def _build_loader(self) -> list[str]:
        arguments = ["dataset"]
        if not self._loader.collates:
            arguments.append("batch_size=None")
        elif self._loader.can_replay:
            arguments.append(self._split("dataset") if self._job.ranks > 1 else "shuffle=True")
        lines, collate = self._build_target("dataset"), self._collate()
        if collate:
            arguments.append(f"collate_fn={collate}")
        kind = self._imported("torch.utils.data", "DataLoader")
        return [*lines, _call("loader", kind, arguments)]

    def _split(self, dataset: str) -> str:
        return f"sampler={self._imported('torch.utils.data', 'DistributedSampler')}({dataset})"

    def _rebuild_loader(self) -> list[str]:
        target, place = self._target, "loader"
        if lightning.is_data_module(target.built):
            hooks = {"prepare_data": "()", "setup": "('fit')"}
            lines = self._build_target("data")
            lines += [f"data.{n}{call}" for n, call in hooks.items() if hasattr(target.built, n)]
            lines.append("loader = data.train_dataloader()")
        else:
            lines = self._build_target("loader")
        place += target.wrapper.path if target.wrapper else ""
        arguments = self._own_arguments()
        kind = "type(own)" if _takes(type(target.template), arguments) else None
        kind = kind or self._imported("torch.utils.data", "DataLoader")
        return [*lines, f"own = {place}", _call(place, kind, ["own.dataset", *arguments])]

    def _own_arguments(self) -> list[str]:
        own, loader, arguments = self._target.template, self._loader, []
        if own.batch_sampler is None:
            arguments.append("batch_size=None")
        elif not loader.forms_batches and own.batch_size:  # a wrapper regroups them
            arguments.append("batch_size=own.batch_size")
        if not isinstance(own.dataset, IterableDataset):
            sampler = "sampler=own.sampler"
            if own.batch_sampler is not None and not loader.forms_batches:
                arguments, sampler = [], "batch_sampler=own.batch_sampler"
            elif own.batch_sampler is not None and not own.batch_size:
                sampler = "sampler=own.batch_sampler.sampler"
            arguments.append(self._split("own.dataset") if loader.is_split_for_ranks else sampler)
        arguments.append(f"collate_fn={self._collate() or 'own.collate_fn'}")
        kept = (name for name in ("worker_init_fn", "generator") if getattr(own, name, None))
        return [*arguments, *(f"{name}=own.{name}" for name in kept)]


def _keyword(name: str, value: str) -> str:
    return f"{name}={value}" if name.isidentifier() else f"**{{{name!r}: {value}}}"


def _call(variable: str, callee: str, arguments: list[str]) -> str:
    return f"{variable} = {callee}({', '.join(arguments)}, **config.dataloader)"


def _takes(kind: type[Any], arguments: list[str]) -> bool:
    """Whether this is a subclass that can be built as torch's own loader is."""
    names = [one.partition("=")[0] for one in arguments]
    try:
        inspect.signature(kind).bind(None, num_workers=0, **dict.fromkeys(names))
    except TypeError:
        return False
    return kind is not DataLoader
