"""Recognising the tuned loader as it is built, and giving it the file's settings."""

import re
from dataclasses import dataclass, replace

import torch

from autotune.inside.hooks.marks import Places, Site, draws, rebuilt_from, site_of
from autotune.inside.hooks.settings import TorchLoader, apply_settings, settings_of
from autotune.inside.loader.base import only_groups_indices
from autotune.wire.frames import is_at, source_line
from autotune.wire.real_run import Applied, NotApplied, RunPlan
from autotune.wire.settings import Settings

_EVALUATION = re.compile(
    r"(?<![a-z])(val|valid|validat\w+|eval\w*|test|dev|predict)(?![a-z])", re.I
)


@dataclass
class Role:
    """What is known of a loader. A framework's copies of it share this."""

    site: Site
    own: Settings  # as the script built it
    is_late: bool  # built once the training had begun
    is_tuned: bool = False

    @property
    def is_for_evaluation(self) -> bool:
        """Whether the variable or the function that it comes from is named so."""
        for call in self.site.calls:
            variable = re.match(r"([\w.]+) *=", source_line(call))
            if _EVALUATION.search(f"{call.function} {variable[1] if variable else ''}"):
                return True
        return False


def role_of(loader: TorchLoader | None) -> Role | None:
    return getattr(loader, "_dltune_role", None)


def current_settings(loader: TorchLoader) -> Settings:
    return settings_of(loader, only_groups_indices(loader.batch_sampler))


class TunedLoader:
    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._places = plan, Places()
        self._first: tuple[Site, int, int | None] | None = None  # and its dataset's id, and length
        self._candidates = 0  # loaders that could be the training loader
        self._is_used = False

    def built(self, loader: TorchLoader, is_late: bool) -> None:
        if not (role := role_of(rebuilt_from(loader))):
            role = Role(site_of(loader), current_settings(loader), is_late)
            self._candidates += not role.is_for_evaluation
            role.is_tuned = bool(self._plan.dataloader) and self._recognises(loader, role)
        vars(loader)["_dltune_role"] = role
        self._apply(loader, role)

    def _recognises(self, loader: TorchLoader, role: Role) -> bool:
        site, plan = role.site, self._plan
        if self._first:  # the script may build it again, but the same lines may build others too
            first, dataset, length = self._first
            is_again = self._is_used or id(loader.dataset) == dataset
            is_again |= not plan.mark and site.calls != first.calls
            is_alike = replace(site, calls=first.calls) == first and draws(loader) == length
            return is_again and is_alike and (site == first or not role.is_for_evaluation)
        if plan.mark:
            return site.fits(plan.mark) and self._places.of(loader, None) == plan.mark.place
        if plan.location:
            return is_at(site.location, plan.location) and not role.is_for_evaluation
        return site.shuffles and not role.is_for_evaluation

    def used(self, loader: TorchLoader) -> None:
        """Call this before its length is taken, or it is iterated."""
        if not (role := role_of(loader)):
            return
        plan = self._plan
        is_open = plan.dataloader and not (self._first or plan.mark or plan.location)
        if is_open and self._candidates == 1 and torch.is_grad_enabled():
            role.is_tuned = not role.is_for_evaluation  # it does not shuffle, but it is alone
        self._apply(loader, role)

    def _wanted(self, own: Settings) -> Settings:
        wanted = own.but(**self._plan.dataloader)
        is_fixed = self._plan.lacks_accumulation or not own.batch_size
        return wanted.but(batch_size=own.batch_size) if is_fixed else wanted

    def _apply(self, loader: TorchLoader, role: Role) -> None:
        if not role.is_tuned or vars(loader).get("_dltune_is_set"):
            return
        vars(loader)["_dltune_is_set"] = True
        self._first = self._first or (role.site, id(loader.dataset), draws(loader))
        now = current_settings(loader)
        wanted = self._wanted(now)
        # A copy with another size than the script gave has derived it from the tuned one.
        if now.batch_size != role.own.batch_size:
            wanted = wanted.but(batch_size=now.batch_size)
        apply_settings(loader, wanted, bool(now.batch_size))
        if not wanted.num_workers:
            loader.timeout = 0  # which torch refuses without workers

    def read_back(self, loader: TorchLoader, role: Role) -> list[Applied | NotApplied]:
        """Say, at the tuned loader's first pass, what it really has."""
        if self._is_used or not role.is_tuned:
            return []
        self._is_used, plan, location = True, self._plan, role.site.location
        after = current_settings(loader)
        after = after.but(batch_size=after.batch_size or self._wanted(role.own).batch_size)
        after = after.but(pin_memory=after.pin_memory and torch.accelerator.is_available())
        stated = role.own.but(**plan.dataloader)
        missed = [n for n in plan.dataloader if getattr(stated, n) != getattr(after, n)]
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        applied = Applied(location, role.own, after, is_stream, not (plan.mark or plan.location))
        return [applied, *(NotApplied(location, name, self._why(name, role)) for name in missed)]

    def _why(self, name: str, role: Role) -> str:
        if name in ("batch_size", "drop_last") and not role.own.batch_size:
            return "this loader forms its own batches"
        if name == "batch_size" and self._plan.lacks_accumulation:
            return "it goes with gradient accumulation, which only the script can do"
        if name == "pin_memory" and not torch.accelerator.is_available():
            return "there is no accelerator to pin memory for"
        return "the script or its framework changed it afterwards"
