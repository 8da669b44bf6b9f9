"""Finding the state that a loader's workers copy.

It is whatever the code that reads samples can reach: the attributes and globals which that code
names, starting from ``__getitem__``, ``__iter__`` and ``collate_fn``. So a dataset may hold the
trainer or the whole config, and only what it uses of them counts.
"""

import contextlib
import functools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from autotune.inside.hooks import digests
from autotune.inside.hooks.code_names import names_in
from autotune.inside.hooks.digests import Digest, Sort, checksum
from autotune.inside.hooks.state import LRU_CACHE, Part, State
from autotune.wire.frames import is_users_file

_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "__getattr__")
_MAX_PARTS, _MAX_LONG_PARTS = 3000, 64
_FEW_ITEMS = 64  # that get a path each
_BRIEF_BYTES = 4096  # of each array, once there have been too many
_PLAIN_HOLDERS = ("types", "argparse", "collections")  # of the standard library


class Found(NamedTuple):
    """Where a value was found."""

    path: str
    parent: str
    name: str  # the last attribute or key on the way
    owner: Any = None  # on which it can be set by that name
    is_users: bool = False  # a global or a closure of the user's own function
    is_in_a_library: bool = False  # in one of its objects, so a like name of the user's is chance


class Setting(NamedTuple):
    """An attribute, a key or a global, with the value that it had."""

    scope: dict[str, Any]
    name: str
    value: Any

    @property
    def has_changed(self) -> bool:
        now = self.scope.get(self.name)
        if now is self.value:
            return False
        return not (_are_plain([now, self.value]) and now == self.value)


def state_of(is_thorough: bool = True, **roots: Any) -> State:
    return Walk(roots, is_thorough).state


def roots_of(loader: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


class Walk:
    """Goes breadth first. An attribute is followed once some code that was reached has named it."""

    def __init__(self, roots: dict[str, Any], is_thorough: bool) -> None:
        self.state, self._is_thorough = State(), is_thorough
        self.places: dict[str, Found] = {}
        self._names: set[str] = set(_ENTRIES)
        self._queue = deque((Found(name, "", name), value) for name, value in roots.items())
        self._unnamed: dict[str, list[tuple[Found, Any]]] = defaultdict(list)
        self._keys_of_dicts: list[set[str]] = []
        self._seen: dict[int, tuple[str, Any]] = {}  # holding each, so that its id stays its own
        self._long_parts = 0
        while (self._queue or self._follow_lookup_tables()) and len(self.places) < _MAX_PARTS:
            place, value = self._queue.popleft()
            with contextlib.suppress(Exception):  # another thread may be changing it
                self._visit(place, value)

    def add_to(self, path: str, amount: float) -> None:
        """Change a number that was found. Only a worker of a trial may do that."""
        place, number = self.places[path], self.state.parts[path].digest.size
        store = operator.setitem if isinstance(place.owner, dict) else setattr
        store(place.owner, place.name, number + amount)

    def settings(self) -> Iterator[Setting]:
        """Yield those that the user's reading code uses, and does not set itself."""
        for path, part in self.state.parts.items():
            owner = self.places[path].owner
            if owner is None or isinstance(owner, type) or not self.state.is_a_setting(part):
                continue
            scope = owner if type(owner) is dict else digests.own_dict(owner)
            if part.name in scope:
                yield Setting(scope, part.name, scope[part.name])

    def _follow_lookup_tables(self) -> bool:
        """Where no key of a dict is named, any may be looked up."""
        while self._keys_of_dicts and not self._queue:
            if (keys := self._keys_of_dicts.pop()).isdisjoint(self._names):
                for key in sorted(keys):
                    self._queue += self._unnamed.pop(f"[{key}", ())
        return bool(self._queue)

    def _add_names(self, names: Any) -> None:
        for name in sorted(set(names) - self._names):
            self._names.add(name)
            self._queue += [*self._unnamed.pop(name, ()), *self._unnamed.pop(f"[{name}", ())]

    def _offer(self, place: Found, value: Any, is_key: bool = False) -> None:
        if place.name in self._names:
            self._queue.append((place, value))
        else:
            self._unnamed[f"[{place.name}" if is_key else place.name].append((place, value))

    def _visit(self, place: Found, value: Any) -> None:
        if digest := self._digest(place, value):
            self.places[place.path] = place
            part = Part(
                digest, place.parent, place.name, place.is_users, place.is_in_a_library, type(value)
            )
            self.state.parts.setdefault(place.path, part)

    def _digest(self, place: Found, value: Any) -> Digest | None:
        if type(value) is str and value.isidentifier():  # it may choose a key, as a mode does
            self._add_names([value])
        most_bytes = {} if self._has_room else {"most_bytes": _BRIEF_BYTES}
        if digest := digests.of_plain(value, **most_bytes):
            self._long_parts += digest.sort is Sort.COLLECTION and digest.size > _FEW_ITEMS
            return digest
        if _is_code(value):
            return self._of_code(place, value)
        if id(value) in self._seen and not (type(value) is tuple and len(value) <= _FEW_ITEMS):
            return Digest(Sort.VALUE, checksum(self._seen[id(value)][0]))
        self._seen[id(value)] = place.path, value
        if issubclass(type(value), digests.COLLECTIONS):
            return self._of_collection(place, value)
        if (columns := digests.columns_of_table(value)) is not None:
            each = [digests.of_plain(one) or digests.of_opaque(one) for one in columns]
            content = checksum([one.content for one in each])
            return Digest(Sort.COLLECTION, content, len(value), each)
        return self._of_object(place, value)

    @property
    def _has_room(self) -> bool:
        return self._long_parts < _MAX_LONG_PARTS

    def _of_collection(self, place: Found, value: Any) -> Digest:
        base = digests.base_of(value)
        length, items = base.__len__(value), digests.some_items(value, _FEW_ITEMS + 1)
        if type(value) is not base:
            self._of_object(place, value)
        if length <= _FEW_ITEMS and base is dict and all(type(key) is str for key, _ in items):
            self._keys_of_dicts.append({key for key, _ in items})
            for key, item in items:
                self._offer(Found(f"{place.path}[{key!r}]", place.path, key, value), item, True)
            # A config may gain keys that no reader uses. A cache shows by its length.
            is_config = any(key in self._names for key, _ in items)
            return Digest(Sort.COLLECTION, 0, 0 if is_config else length)
        if length <= _FEW_ITEMS and base in (list, tuple) and not _are_plain(items):
            for position, item in enumerate(items):
                path = f"{place.path}[{position}]"
                self._queue.append((place._replace(path=path, parent=place.path, owner=None), item))
            return Digest(Sort.COLLECTION, 0, length)
        self._long_parts += length > _FEW_ITEMS
        if not self._has_room:
            return Digest(Sort.COLLECTION, 0, length)
        return digests.of_collection(value, self._is_thorough)

    def _of_object(self, place: Found, value: Any) -> Digest:
        kind, attributes = type(value), digests.attributes_of(value)
        package = str(kind.__module__).partition(".")[0]
        is_standard = package in sys.stdlib_module_names and not _is_users_class(kind)
        if is_standard and package not in _PLAIN_HOLDERS:
            return digests.of_opaque(value)
        self.state.object_ids.add(id(value))
        is_foreign = not (is_standard or _is_users_class(kind))
        for name, item in attributes.items():
            inner = Found(f"{place.path}.{name}", place.path, name, value)
            self._offer(inner._replace(is_in_a_library=is_foreign), item)
        self._enter_class(kind)
        if not (attributes or kind.__dictoffset__):  # its state is in native code
            return digests.of_opaque(value)
        return Digest(Sort.VALUE, checksum(kind.__name__))

    def _enter_class(self, kind: type) -> None:
        for owner in kind.__mro__[:-1]:
            if id(owner) in self._seen:
                continue
            self._seen[id(owner)], is_users = (owner.__name__, owner), _is_users_class(owner)
            for name, item in vars(owner).items():
                if is_users or _is_code(item):
                    self._offer(Found(f"{owner.__name__}.{name}", "", name, owner), item)

    def _of_code(self, place: Found, value: Any) -> Digest | None:
        """Return None for a method as its class has it, which is no state."""
        kind, is_new = type(value), id(value) not in self._seen
        if issubclass(kind, type):
            if _is_users_class(value):
                self._enter_class(value)
            return Digest(Sort.VALUE, checksum(value.__qualname__))
        self._seen[id(value)] = place.path, value
        if is_new:
            self._queue += _held_by(place, value)
        if kind is ModuleType and is_new and _is_users_module(value):
            for name, item in vars(value).items():
                self._offer(Found(f"{value.__name__}.{name}", "", name, value), item)
        if kind is LRU_CACHE:
            return Digest(Sort.COLLECTION, 0, value.cache_info().currsize)
        if kind is FunctionType and is_new:
            self._enter_function(value)
        if isinstance(place.owner, type) or kind is ModuleType:
            return None
        name, code = getattr(value, "__name__", ""), getattr(value, "__code__", None)
        return Digest(Sort.VALUE, checksum(name, code and code.co_firstlineno))

    def _enter_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        names = names_in(code)
        self._add_names(names.attributes)
        if is_users_file(code.co_filename):
            self.state.users_names |= names.attributes | names.globals
            self.state.assigned |= names.assigned
            self.state.files.add(code.co_filename)
        module = str(scope.get("__name__"))
        prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
        for name in sorted(names.globals & scope.keys()):
            if (path := prefix + name) not in self.places:
                self.places[path] = place = Found(path, "", name, scope, is_users=True)
                self._queue.append((place, scope[name]))


def _held_by(place: Found, value: Any) -> Iterator[tuple[Found, Any]]:
    """Yield what a function, a bound method or a partial carries with it."""
    held: dict[str, Any] = {}
    is_users = False
    if type(value) is FunctionType:
        is_users = is_users_file(value.__code__.co_filename)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not yet assigned
                held[name] = cell.cell_contents
        held |= {"__defaults__": value.__defaults__} if is_users else {}
    elif issubclass(type(value), functools.partial):
        held = {"func": value.func, "args": value.args, **value.keywords}
    elif type(value) not in (ModuleType, BuiltinFunctionType):
        names = ("__self__", "__func__", "fget", "func", "__wrapped__")
        held = {name: getattr(value, name) for name in names if hasattr(value, name)}
    for name, item in held.items():
        owner = place.owner if isinstance(place.owner, type) and _is_code(item) else None
        yield Found(f"{place.path}.{name}", place.path, name, owner, is_users), item


def _is_code(value: Any) -> bool:
    functions = (FunctionType, BuiltinFunctionType, MethodType, LRU_CACHE, functools.partial)
    methods = (property, functools.cached_property, staticmethod, classmethod)
    return issubclass(type(value), (type, ModuleType, *functions, *methods))


def _are_plain(items: Any) -> bool:
    return all(type(one) in (int, float, str, bool, bytes, type(None)) for one in items)


def _is_users_module(module: ModuleType | None) -> bool:
    scope = vars(module) if module else {}
    file = scope.get("__file__")
    return is_users_file(file) if isinstance(file, str) else scope.get("__name__") == "__main__"


def _is_users_class(kind: type) -> bool:
    return _is_users_module(sys.modules.get(kind.__module__))
