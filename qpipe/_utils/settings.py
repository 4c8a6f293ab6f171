"""The base of every typed settings class."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeAliasType, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from qpipe._utils.errors import ConfigError, format_suggestion


class Settings(BaseModel):
    """Keyword-only, immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate `values`, or raise one ConfigError that lists every problem under its full key.

        Args:
            values: The settings by name.
            where: The key of `values` in the configuration, such as `stages.export`.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            messages_by_key: dict[str, list[str]] = {}
            for error in validation_error.errors():
                path, owner = _locate_error(cls, error["loc"])
                full_key = ".".join(filter(None, [where, *path]))
                messages_by_key.setdefault(full_key, []).append(_format_error(error, path, owner))
            # Each member of a union reports its own error.
            problems = [f"{key}: {', or '.join(messages)}" for key, messages in messages_by_key.items()]
            raise ConfigError(*(problem.removeprefix(": ") for problem in problems)) from None

    def get_cache_key(self) -> Any:
        """Return plain data for whatever decides a node's result besides its settings. A Path counts by its content."""
        return None


def find_nested_settings(annotation: Any) -> tuple[type[BaseModel] | None, int]:
    """Return the settings class inside a field's `annotation`, and the number of dicts and lists around it."""
    if isinstance(annotation, TypeAliasType):
        return find_nested_settings(annotation.__value__)
    origin = get_origin(annotation)
    if origin is None:
        is_settings = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        return (annotation if is_settings else None), 0
    arguments = get_args(annotation)[:1] if origin is Annotated else get_args(annotation)
    for argument in arguments:
        settings_class, depth = find_nested_settings(argument)
        if settings_class:
            return settings_class, depth + (origin in (dict, list, tuple))
    return None, 0


def _format_error(error: ErrorDetails, path: list[str], owner: type[BaseModel]) -> str:
    if error["type"] == "extra_forbidden":
        keys = [field.alias or name for name, field in owner.model_fields.items()]
        return f"unknown key. {format_suggestion(path[-1], keys)}"
    if error["type"] == "missing":
        return "must be set"
    message = error["msg"].removeprefix("Value error, ")
    return f"{message} (got {error['input']!r})" if path else message


def _locate_error(owner: type[BaseModel], location: tuple[int | str, ...]) -> tuple[list[str], type[BaseModel]]:
    """Return the keys that lead to an error, and the class that has the last. Drops the labels of union members."""
    if not location:
        return [], owner
    name = str(location[0])
    field = owner.model_fields.get(name)
    nested_class, depth = find_nested_settings(field.annotation) if field else (None, 0)
    if nested_class is None or len(location) == 1:
        return [name], owner
    container_keys = [str(key) for key in location[1 : 1 + depth]]
    nested_location = location[1 + depth :]
    if nested_location[:1] == (nested_class.__name__,):
        nested_location = nested_location[1:]
    nested_path, nested_owner = _locate_error(nested_class, nested_location)
    return [name, *container_keys, *nested_path], nested_owner
