"""YAML as people type it: read safely with line numbers, and written to read back the same."""

from __future__ import annotations

import codecs
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from autotune.core import shell
from autotune.core.errors import UsageError
from autotune.core.secrets.leaves import KeyPath, leaves, replaced
from autotune.core.secrets.templates import VARIABLE_NAME, Template, Templates
from autotune.core.units import MIB, format_size
from autotune.wire.secret_names import MASK

MAX_FILE_BYTES = MIB // 4
MAX_DEPTH = 20
MAX_VALUES, _MAX_CHARACTERS = 20_000, 2 * MAX_FILE_BYTES  # once aliases are expanded

# Keys under these belong to the user's code, so their spelling is kept.
_VERBATIM_BLOCKS = {"args", "model_args", "env", "versions"}
_TEXT_BLOCKS = {"env", "command", "allow_write", "allow_network"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_YAML_WORDS = {"yes": True, "on": True, "no": False, "off": False, "~": None, "": None}
_LAYOUT = re.compile(r"^[ \xa0]*([\w-]+:[ \xa0]+)?", re.MULTILINE)
_INDENT_WITH_TAB = re.compile(r" *\t[ \t]*[^\s#\0]")
_STANDARD_TAG = "tag:yaml.org,2002:"
_DATA_TAGS = {"str", "int", "float", "bool", "null", "timestamp", "value", "merge", "seq", "map"}
_ENV_TAG, _UNTAGGED = "!env", "untagged"
_MERGE = -1  # in a path, where it is neither a key nor a place in a list


class _YamlLoader(yaml.SafeLoader):
    """The parser that every build of PyYAML has. Scalars are left to ``typed``."""

    def peek(self, index: int = 0) -> str:
        """YAML allows a tab that does not indent, and this parser would refuse it."""
        place = self.pointer + index
        if (found := str(self.buffer[place])) != "\t":
            return found
        line_start = self.buffer.rfind("\n", 0, place) + 1
        return found if _INDENT_WITH_TAB.match(self.buffer, line_start) else " "

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        own_resolve: Callable[..., str] = super().resolve
        tag = own_resolve(kind, value, implicit)
        return _UNTAGGED if kind is yaml.ScalarNode and implicit[0] and value != "<<" else tag


def typed(text: str) -> Any:
    """Type numbers, booleans and null. Unlike in YAML 1.1, 007, 1:30 and dates stay text."""
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,99}(_\d{3}){0,9})", text):
        return int(text)
    if re.fullmatch(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text):
        return float(text) if math.isfinite(float(text)) else text  # such as the hash 12e4567
    return _WORDS.get(text.lower(), text)


def _plain_scalar(text: str) -> Any:
    return _YAML_WORDS[text.lower()] if text.lower() in _YAML_WORDS else typed(text)


@dataclass
class Document:
    """The data in a YAML text, and the line on which each key stands."""

    name: str
    data: Any = None
    templates: Templates = field(default_factory=dict)  # of each !env
    unset: dict[KeyPath, UsageError] = field(default_factory=dict)  # a mask stands in for these
    lines: dict[KeyPath, int] = field(default_factory=dict)
    _values_read: int = 0
    _characters_read: int = 0

    @classmethod
    def parse(cls, text: str, name: str, allows_unset: bool = False) -> Document:
        document = cls(name)
        # Text copied from a web page has no-break spaces where YAML needs plain ones.
        text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
        try:
            _refuse_deep_nesting(text, name)
            root = yaml.compose(text, _YamlLoader)
        except (yaml.YAMLError, UnicodeEncodeError) as error:
            mark = getattr(error, "problem_mark", None)
            place = f"{name}, line {mark.line + 1}" if mark else name
            problem = getattr(error, "problem", None) or getattr(error, "reason", error)
            raise UsageError(
                f"{place}: not valid YAML: {problem}.",
                "Indent with spaces, and put single quotes around text with : or \\ in it.",
            ) from None
        document.data = document._value(root, ()) if root else None
        document._fill_templates()
        if document.unset and not allows_unset:
            raise next(iter(document.unset.values()))
        return document

    def _fill_templates(self) -> None:
        values = {}
        for path, key, template in leaves(self.data):
            if not isinstance(template, Template):
                continue
            self.templates[path] = template
            if unset := [name for name in template.names if name not in os.environ]:
                message = f"{self.place(path)}: the environment variable {unset[0]} is not set."
                self.unset[path] = UsageError(
                    message, f"Set it first: {shell.assignment(unset[0])}"
                )
                values[path] = MASK
            else:
                template.remember_under(key)
                values[path] = template.filled()
        self.data = replaced(self.data, values)

    def place(self, path: KeyPath) -> str:
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}, line {self.lines[path]}" if path else self.name

    def _refusal(self, node: yaml.Node, problem: str, remedy: str) -> UsageError:
        return UsageError(f"{self.name}, line {node.start_mark.line + 1}: {problem}.", remedy)

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._values_read += 1
        self._characters_read += len(node.value)
        is_large = self._values_read > MAX_VALUES or self._characters_read > _MAX_CHARACTERS
        if len(path) > MAX_DEPTH or is_large:
            most = format_size(_MAX_CHARACTERS)
            problem = f"it expands past {MAX_DEPTH} levels, {MAX_VALUES:,} values or {most}"
            raise self._refusal(node, problem, "Write the values out without nested aliases.")
        if node.tag == _ENV_TAG and isinstance(node, yaml.ScalarNode):
            return self._template(node, is_command=path == ("job", "command"))
        if node.tag.removeprefix(_STANDARD_TAG) not in (*_DATA_TAGS, _UNTAGGED):
            raise self._refusal(node, f"the tag {node.tag} is not allowed", "Write plain data.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, n)) for n, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        is_argument = "args" in path or "model_args" in path
        in_text_block = _TEXT_BLOCKS.intersection(path[:-1]) and not is_argument
        is_text = node.style or in_text_block or node.tag == f"{_STANDARD_TAG}str"
        return node.value if is_text else _plain_scalar(node.value)

    def _template(self, node: yaml.ScalarNode, is_command: bool) -> Template | list[str]:
        """A command is split first, so that a variable stays within its word."""
        template = Template(node.value if "${" in node.value else f"${{{node.value}}}")
        if not is_command:
            return template
        try:
            return [Template(word) if "${" in word else word for word in shell.split(template)]
        except ValueError as error:
            raise self._refusal(node, str(error).lower(), "Quote words as in a shell.") from None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refusal(key_node, "a key must be a word", "Write `key: value`.")
            key = self._key(key_node, path)
            sources = (
                value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
            )
            is_merge = key_node.tag == f"{_STANDARD_TAG}merge" and bool(sources)
            if is_merge and all(isinstance(one, yaml.MappingNode) for one in sources):
                for source in reversed(sources):  # the first has precedence
                    merged |= self._value(source, (*path, _MERGE))
                continue
            if (*path, key) == ("dataloader", "batch_size") and value_node.value == "":
                continue  # empty is the default, whereas null turns batching off
            if key in own:
                problem = f"'{key}' is given twice, first on line {self.lines[(*path, key)]}"
                raise self._refusal(key_node, problem, "Keep one of them.")
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            own[key] = self._value(value_node, (*path, key))
        return merged | own

    def _key(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        self._characters_read += len(node.value)
        if not _VERBATIM_BLOCKS.intersection(path):
            return re.sub(r"[-\s]", "_", node.value.strip().lower())
        is_in_a_value = len([key for key in path if key != _MERGE]) > 2  # below job.args.NAME
        number = typed(node.value) if is_in_a_value and node.tag == _UNTAGGED else None
        return number if type(number) is int else node.value


def _refuse_deep_nesting(text: str, name: str) -> None:
    """Check the depth on the flat event stream, since PyYAML would overflow the stack."""
    depth = 0
    for event in yaml.parse(text, _YamlLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{name} is nested more than {MAX_DEPTH} levels deep.", "Flatten it.")


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a file's text, whether saved as UTF-8 or UTF-16, with or without a BOM."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.",
            "Check the path. `dltune profile` writes dltune.yaml and dltune.json.",
        ) from None
    if len(raw) > max_bytes:
        message = f"{path} is larger than {format_size(max_bytes)}."
        raise UsageError(message, "Check that it is the right file.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(raw.find(0), "utf-8-sig")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        message = f"{path}, line {line}: the text is neither UTF-8 nor UTF-16."
        raise UsageError(message, "Save it as UTF-8.") from None


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        stays_text = _plain_scalar(text) == text and text.isprintable()
        return self.represent_scalar(f"{_STANDARD_TAG}str", text, None if stays_text else '"')

    def represent_row(self, items: list[Any]) -> yaml.SequenceNode:
        is_flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence(f"{_STANDARD_TAG}seq", items, flow_style=is_flat)

    def represent_template(self, text: Template) -> yaml.ScalarNode:
        return self.represent_scalar(_ENV_TAG, text.only_name or str(text), '"')

    def choose_scalar_style(self) -> str:
        """PyYAML would put quotes around whatever has a tag."""
        event: Any = self.event
        is_name = event.tag == _ENV_TAG and VARIABLE_NAME.fullmatch(event.value)
        return "" if is_name else super().choose_scalar_style()

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Template, _Dumper.represent_template)
_Dumper.add_representer(list, _Dumper.represent_row)


def dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000)
