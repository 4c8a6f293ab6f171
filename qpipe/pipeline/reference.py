"""Describes settings classes for people: each setting's default, its accepted values and its sentence."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from qpipe._utils.settings import find_nested_settings

_TYPE_NAMES: dict[Any, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    Path: "path",
    dict: "mapping",
    list: "list",
    tuple: "list",
    Any: "anything",
}


@dataclass(frozen=True)
class SettingDescription:
    """One row of the reference."""

    key: str  # dotted if the setting is nested
    default: str
    accepted_values: str
    sentence: str


def describe_fields(settings_class: type[BaseModel], prefix: str = "") -> Iterator[SettingDescription]:
    """Yield each setting of `settings_class`, followed by the settings nested in it. `prefix` starts every key."""
    for name, field in settings_class.model_fields.items():
        key = prefix + (field.alias or name)
        yield SettingDescription(key, _format_default(field), _format_type(field.annotation), field.description or "")
        nested_class, depth = find_nested_settings(field.annotation)
        if nested_class and nested_class is not settings_class:
            yield from describe_fields(nested_class, f"{key}.{'NAME.' * depth}")


def format_markdown_table(descriptions: Iterable[SettingDescription]) -> str:
    """Return a Markdown table with a row for each setting."""
    lines = ["| Setting | Default | Accepts | Meaning |", "|---|---|---|---|"]
    for description in descriptions:
        cells = [f"`{description.key}`", f"`{description.default}`", description.accepted_values, description.sentence]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def format_value(value: Any) -> str:
    """Return `value` as JSON, which a recipe accepts too."""
    return json.dumps(to_jsonable_python(value, fallback=str))


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "(required)"
    default = field.get_default(call_default_factory=True, validated_data={})
    return "{}" if isinstance(default, BaseModel) else format_value(default)


def _format_type(annotation: Any) -> str:
    if isinstance(annotation, TypeAliasType):
        return _format_type(annotation.__value__)
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is Literal:
        return " | ".join(value if isinstance(value, str) else format_value(value) for value in arguments)
    if origin is UnionType:
        return " | ".join(dict.fromkeys(map(_format_type, arguments)))
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return "mapping"
    base_type = origin or annotation
    return _TYPE_NAMES.get(base_type) or getattr(base_type, "__name__", str(base_type))
