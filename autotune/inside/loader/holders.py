"""Finding the containers that a dataset or a stream can reach, and the names that they go by."""

import functools
import gc
import queue
import re
import sys
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from autotune.inside.loader.holder_source import stated_bound, usages
from autotune.inside.loader.object_sizes import (
    CONTAINERS,
    FILES,
    PLAIN_DATA,
    Contents,
    Scale,
    attributes,
    is_a,
    length,
    some_entries,
)
from autotune.wire.frames import is_users_file, variables_of
from autotune.wire.memory_notes import Holder

_MAX_OBJECTS, _MAX_HOLDERS = 3000, 16
_SMALL = 16  # entries: the objects in such a container are looked into one by one
_NOTABLE_BYTES = 16 << 10
_CACHE_PARTS = 16
_LRU_CACHE: Any = type(functools.lru_cache(len))
_ADAPTERS = (chain, islice, map, filter, zip, enumerate, functools.partial, MethodType)
_DESCRIPTORS = (staticmethod, classmethod, property)
_BOUND_ATTRIBUTE = re.compile(r"(max_?(size|len|items|entries)|capacity)$")
_IGNORED_PACKAGES = ("logging", "threading", "multiprocessing", "importlib", "typing", "abc")


@dataclass(frozen=True)
class _Named:
    """An object, with the last variable on the way to it."""

    value: Any
    name: str = ""
    variable: str = ""
    functions: tuple[CodeType, ...] = ()  # that may use the variable
    scope: Mapping[str, Any] = field(default_factory=dict)  # in which they look up names
    is_local: bool = False
    owner: Any = None  # a library's cache or queue, of which this is the inner container


def find_holders(roots: Iterable[Any]) -> tuple[Holder, ...]:
    """Return the largest containers that these objects and frames can reach."""
    seen: set[int] = set()
    reached = list(_walk(roots, seen))
    by_name: dict[str, Holder] = {}
    for named in reached:
        contents = _contents(named.value, seen) if named.name else None
        if contents and (contents.size_bytes >= _NOTABLE_BYTES or contents.has_open_files):
            holder = _describe(named, contents)
            by_name[holder.name] = _together(holder, by_name.get(holder.name))
    ranked = sorted(by_name.values(), key=lambda one: (not one.has_open_files, -one.size_bytes))
    return tuple(ranked[:_MAX_HOLDERS])


def reachable(roots: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object with its name, which may be empty. Long containers are not entered."""
    return ((named.name, named.value) for named in _walk(roots, set()))


def _together(holder: Holder, other: Holder | None) -> Holder:
    """Add up those of one name, as in the parts of a ConcatDataset."""
    if not other:
        return holder
    return replace(
        other,
        entries=holder.entries + other.entries,
        size_bytes=holder.size_bytes + other.size_bytes,
        capacity=holder.capacity and other.capacity and holder.capacity + other.capacity,
    )


def _walk(roots: Iterable[Any], seen: set[int]) -> Iterator[_Named]:
    """Go breadth first, so that each object gets its nearest name."""
    waiting = deque(map(_Named, roots))
    while waiting and len(seen) < _MAX_OBJECTS:
        named = waiting.popleft()
        if id(named.value) not in seen and named.value is not None:
            seen.add(id(named.value))
            yield named
            waiting.extend(_parts(named))


def _parts(named: _Named) -> Iterable[_Named]:
    value = named.value
    if is_a(value, (*PLAIN_DATA, ModuleType, _LRU_CACHE)):
        return ()
    if is_a(value, GeneratorType):
        return [*_locals(value.gi_frame), *_iterated_by(value)] if value.gi_frame else ()
    if is_a(value, FrameType):
        return _locals(value)
    if is_a(value, FunctionType):
        return _used_by(value)
    if is_a(value, type):
        return _class_attributes(value)
    if is_a(value, CONTAINERS):
        entries = some_entries(value, _SMALL // 2) if length(value) <= _SMALL else []
        return [replace(named, value=one) for one in entries if _is_looked_into(one)]
    if is_a(value, (*_ADAPTERS, *_DESCRIPTORS)):
        return [replace(named, value=one) for one in gc.get_referents(value)]
    return _instance_attributes(named)


def _is_looked_into(entry: Any) -> bool:
    """Data in a small container counts as that container's. Other objects have their own names."""
    is_image = hasattr(type(entry), "getbands")
    return not (is_image or is_a(entry, (*PLAIN_DATA, *CONTAINERS, *FILES)))


def _locals(frame: FrameType) -> Iterator[_Named]:
    code, variables = frame.f_code, variables_of(frame)
    scope, function = ChainMap(variables, frame.f_globals), code.co_name
    if "self" in variables:
        function = f"{type(variables['self']).__name__}.{function}"
    for variable, value in variables.items():
        if variable.isidentifier():
            yield _Named(value, f"`{variable}` in {function}()", variable, (code,), scope, True)
        else:  # the iterator of a generator expression
            yield _Named(value)
    yield from _globals(code, frame.f_globals)


def _iterated_by(generator: Any) -> Iterator[_Named]:
    """What a `for` or a `yield from` reads need not be in any variable."""
    parts = gc.get_referents(generator, generator.gi_frame)
    return (_Named(part) for part in parts if hasattr(type(part), "__next__"))


def _globals(code: CodeType, scope: dict[str, Any]) -> Iterator[_Named]:
    if is_users_file(code.co_filename):
        for variable in filter(scope.__contains__, code.co_names):
            yield _Named(scope[variable], f"`{variable}`", variable, (code,), scope)


def _used_by(function: FunctionType) -> Iterator[_Named]:
    """Yield the globals, the closure and the default arguments of a function of the user's."""
    code = function.__code__
    if not is_users_file(code.co_filename):
        return
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    kept = {name: one for name, cell in cells for one in gc.get_referents(cell)}
    arguments = code.co_varnames[: code.co_argcount]
    kept |= dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
    scope = ChainMap(kept, function.__globals__)
    for variable, value in kept.items():
        yield _Named(value, f"`{variable}` in {code.co_name}()", variable, (code,), scope)
    yield from _globals(code, function.__globals__)


def _module_of(kind: type) -> dict[str, Any]:
    return attributes(sys.modules.get(kind.__module__))


def _is_the_users(kind: type) -> bool:
    file = _module_of(kind).get("__file__")
    return is_users_file(file) if file else kind.__module__ == "__main__"


@functools.cache
def _methods(kind: type, variable: str) -> tuple[CodeType, ...]:
    """Return those that use this attribute."""
    members = (one for base in kind.__mro__ for one in vars(base).values())
    codes = (one.__code__ for one in members if is_a(one, FunctionType))
    return tuple(code for code in codes if variable in code.co_names)


def _attribute(instance: Any, kind: type, variable: str, value: Any) -> _Named:
    scope = ChainMap({"self": instance}, _module_of(kind))
    return _Named(value, f"`{kind.__name__}.{variable}`", variable, _methods(kind, variable), scope)


def _class_attributes(kind: type) -> Iterator[_Named]:
    for base in filter(_is_the_users, kind.__mro__):
        for variable, value in vars(base).items():
            if not variable.startswith("__") or is_a(value, FunctionType):
                yield _attribute(None, kind, variable, value)


def _instance_attributes(named: _Named) -> Iterator[_Named]:
    value, kind = named.value, type(named.value)
    if kind.__module__.partition(".")[0] in _IGNORED_PACKAGES:
        return
    is_a_store = is_a(value, (Mapping, queue.Queue)) and not _is_the_users(kind)
    for variable, part in list(attributes(value).items()):
        if is_a_store and named.name:  # the user knows it by their own name for it
            yield replace(named, value=part, owner=value)
        else:
            yield _attribute(value, kind, variable, part)
    yield _Named(kind)


def _contents(value: Any, elsewhere: set[int]) -> Contents | None:
    if is_a(value, _LRU_CACHE):
        return _cache_contents(value, Scale(elsewhere))
    if is_a(value, CONTAINERS) and length(value):
        return Scale(elsewhere).contents(length(value), some_entries(value))
    return None


def _cache_contents(cache: Any, scale: Scale) -> Contents:
    info, parts = cache.cache_info(), gc.get_referents(cache)
    if info.maxsize is None:
        index = next((one for one in parts if type(one) is dict and len(one) == info.currsize), {})
        return scale.contents(info.currsize, some_entries(index))
    # It refers to the key and the value of each entry in turn, and then to its own attributes.
    of_entries = [one for one in parts if not is_a(one, type)][: 2 * info.currsize]
    sampled = of_entries[-_CACHE_PARTS:]
    return scale.contents(len(of_entries), sampled)._replace(entries=info.currsize)


def _describe(named: _Named, contents: Contents) -> Holder:
    value, found = named.value, usages(named.variable, named.functions)
    location, shuffles = found.filled_at, named.is_local and found.shuffles
    if is_a(value, _LRU_CACHE):
        capacity, is_sure = value.cache_info().maxsize, True
        location = _definition(value.__wrapped__) or location
    elif is_a(value, deque) and value.maxlen:
        capacity, is_sure = value.maxlen, True
    elif capacity := _own_bound(value if named.owner is None else named.owner, contents.entries):
        is_sure = True
    else:
        capacity, is_sure = stated_bound(found, named.scope), shuffles
    # A container may hold one more for a moment. Beyond that, the number was no bound.
    capacity = capacity if capacity and contents.entries <= capacity + 1 else None
    return Holder(
        named.name,
        contents.entries,
        contents.size_bytes,
        location,
        capacity,
        is_capacity_sure=bool(capacity and is_sure),
        is_local=named.is_local,
        shuffles=shuffles or "shuffl" in named.name.lower(),
        has_open_files=contents.has_open_files,
    )


def _definition(function: Any) -> str | None:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else None


def _own_bound(store: Any, entries: int) -> int | None:
    """Return the entries that a cache has room for. Those of cachetools may count in bytes."""
    numbers = {name: value for name, value in attributes(store).items() if type(value) is int}
    bound = next((value for name, value in numbers.items() if _BOUND_ATTRIBUTE.search(name)), 0)
    used = next((value for name, value in numbers.items() if name.endswith("currsize")), 0)
    return bound * entries // (used or entries) if bound > 0 else None
