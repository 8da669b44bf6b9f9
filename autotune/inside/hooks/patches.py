"""Patching torch unnoticed, so that a script's loaders and backward passes can be followed."""

import functools
import inspect
import multiprocessing
import operator
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Protocol

from torch.utils.data import DataLoader

from autotune.inside.hooks.look_alikes import follow_look_alikes
from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.hooks.steps import StepHooks
from autotune.inside.patching import around


class _SubclassMethod:
    """A patched method. Where its class is pickled whole, as by cloudpickle, it is the user's."""

    def __init__(self, own: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, own)
        self._own, self._wrapper = own, wrapper

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._wrapper(self._own, *arguments, **keywords)

    def __get__(self, instance: Any, kind: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._own,), 0)


def _around_method(kind: type[TorchLoader], name: str, wrapper: Callable[..., Any]) -> None:
    if kind is DataLoader:
        around(kind, name, wrapper)
    else:
        setattr(kind, name, _SubclassMethod(getattr(kind, name), wrapper))


class Hooks(Protocol):
    """The calls that the patches make. ``own`` is the method that was replaced."""

    def built(self, loader: TorchLoader) -> object: ...
    def iterate(self, own: Callable[..., Iterator[Any]], loader: TorchLoader) -> Iterator[Any]: ...
    def length(self, own: Callable[..., int], loader: TorchLoader) -> int: ...
    def begin_backward(self) -> None: ...
    def backward(self, tensors: Any) -> None:
        """Called once an outermost backward pass, from these tensors, has returned."""


def new_iterator(loader: TorchLoader) -> Iterator[Any]:
    return loader._get_iterator()


def _files_of_methods(kind: type[TorchLoader]) -> set[str]:
    """Return where the subclasses that leave the making of iterators to torch are defined."""
    if kind._get_iterator is not DataLoader._get_iterator:
        return set()
    subclasses = kind.__mro__[: kind.__mro__.index(DataLoader)]
    methods = (
        inspect.unwrap(m) for one in subclasses for m in vars(one).values() if inspect.isfunction(m)
    )
    return {method.__code__.co_filename for method in methods if hasattr(method, "__code__")}


def install_hooks(hooks: Hooks) -> None:
    def init(own: Any, loader: TorchLoader, /, *arguments: Any, **keywords: Any) -> None:
        own(loader, *arguments, **keywords)
        hooks.built(loader)

    def get_iterator(own: Any, loader: TorchLoader) -> Any:
        """Follow a subclass that asks for torch's iterator itself, without ``__iter__``."""
        caller = sys._getframe(2).f_code.co_filename  # past ``around``
        is_direct = caller in _files_of_methods(type(loader))
        return hooks.iterate(new_iterator, loader) if is_direct else own(loader)

    def patch(kind: type[TorchLoader]) -> None:
        # Patch only classes that make their own iterator: other subclasses call DataLoader's.
        if {"__iter__", "_get_iterator"} <= vars(kind).keys():
            _around_method(kind, "__init__", init)
            _around_method(kind, "__iter__", hooks.iterate)
        if "__len__" in vars(kind):
            _around_method(kind, "__len__", hooks.length)

    def on_subclass(kind: type[TorchLoader], /, **keywords: Any) -> None:
        super(DataLoader, kind).__init_subclass__(**keywords)
        patch(kind)

    patch(DataLoader)
    around(DataLoader, "_get_iterator", get_iterator)
    DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment,method-assign]
    follow_look_alikes(hooks.built)
    StepHooks(hooks.begin_backward, hooks.backward).install()


def is_being_spawned() -> bool:
    """Whether this is a new process, which is importing the script or receiving the dataset."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)
