"""Patching torch unnoticed, so that a script's loaders and backward passes can be followed."""

import functools
import inspect
import multiprocessing
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader

from autotune.inside.hooks.settings import TorchLoader
from autotune.inside.patching import around, when_imported

Value = TypeVar("Value")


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
    _follow_backward(hooks.begin_backward, hooks.backward)


def _follow_backward(on_begin: Callable[[], None], on_step: Callable[[Any], None]) -> None:
    """Reentrant checkpointing calls backward() within backward(), on a GPU from another thread."""
    running: list[None] = []  # the calls of all threads

    def backward(own: Callable[..., None], tensors: Any, *arguments: Any, **keywords: Any) -> None:
        if running or torch.compiler.is_compiling():
            own(tensors, *arguments, **keywords)
            return
        on_begin()
        running.append(None)
        try:
            own(tensors, *arguments, **keywords)
        finally:
            running.pop()
        on_step(tensors)

    def keep_from_compiler(dynamo: Any) -> None:
        """It would compile our hooks with the step, and they would count nothing."""
        nonlocal on_begin, on_step
        dynamo.trace_rules.add("autotune.inside")
        on_begin, on_step = dynamo.disable(on_begin), dynamo.disable(on_step)

    around(torch.autograd, "backward", backward)
    when_imported("torch._dynamo", keep_from_compiler)


def is_being_spawned() -> bool:
    """Whether this is a new process, which is importing the script or receiving the dataset."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


class ByIdentity(Generic[Value]):
    """Keeps what we know of the user's objects beside them, where no pickle or copy finds it.

    It is a weak mapping that never calls ``==`` or ``hash``. A value must not hold its key.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def __setitem__(self, key: Any, value: Value) -> None:
        entries, number = self._entries, id(key)
        entries[number] = (weakref.ref(key, lambda _: entries.pop(number, None)), value)

    def get(self, key: Any) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def pop(self, key: Any) -> Value | None:
        entry = self._entries.pop(id(key), None)
        return entry[1] if entry else None

    def items(self) -> Iterator[tuple[Any, Value]]:
        for reference, value in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, value
