"""Generates the manual's reference of every setting."""

from collections.abc import Sequence

from pydantic import BaseModel

from qpipe.data.settings import DataSettings
from qpipe.hardware.registry import HARDWARE
from qpipe.pipeline.code_digests import is_user_code
from qpipe.pipeline.reference import describe_fields, format_markdown_table
from qpipe.pipeline.registry import STAGES, load_plugins
from qpipe.pipeline.settings import RunSettings
from qpipe.sources.registry import SOURCES

_INTRODUCTION = """# Settings

`qpipe settings` prints this page from the settings' own definitions. A recipe, or a group's file such as
`model=timm`, may replace a default: `qpipe recipes NAME` and `--cfg job` show the values in effect."""


def list_sections(plugin_modules: Sequence[str] = ()) -> dict[str, tuple[str, type[BaseModel]]]:
    """Return the key prefix and the settings class of each section, by title.

    Args:
        plugin_modules: Modules whose plug-ins are listed too. Without any, only the built-in ones are.
    """
    load_plugins(plugin_modules)

    def is_listed(module_name: str) -> bool:
        return bool(plugin_modules) or not is_user_code(module_name)

    sections: dict[str, tuple[str, type[BaseModel]]] = {"Top level": ("", RunSettings), "Data": ("data.", DataSettings)}
    for name, source_class in sorted(SOURCES.get_plugins().items()):
        if is_listed(source_class.__module__):
            sections[f"Source `{name}`"] = ("model.", source_class)
    for name, hardware_class in sorted(HARDWARE.get_plugins().items()):
        if is_listed(hardware_class.__module__):
            sections[f"Hardware `{name}`"] = ("hardware.", hardware_class.settings_type)
    for name, stage in sorted(STAGES.items()):
        if is_listed(stage.function.__module__):
            sections[f"Stage `{name}`"] = ("", stage.settings)
    return sections


def format_settings_page(plugin_modules: Sequence[str] = ()) -> str:
    """Return the page as Markdown. `plugin_modules` is as for `list_sections`."""
    paragraphs = [_INTRODUCTION]
    for title, (prefix, settings_class) in list_sections(plugin_modules).items():
        paragraphs.append(f"## {title}")
        paragraphs.append(format_markdown_table(describe_fields(settings_class, prefix)))
    return "\n\n".join(paragraphs) + "\n"
