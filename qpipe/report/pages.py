"""Renders an HTML page from a template. Every value is escaped, and the pages hold no script."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2


def write_page(template_name: str, path: Path, **values: Any) -> None:
    """Render the template `template_name` with `values`, and write it to `path`."""
    template = _create_environment().get_template(template_name)
    path.write_text(template.render(values), encoding="utf-8")


@cache
def _create_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("qpipe.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = _format_number
    return environment


def _format_number(value: object, format_spec: str = ".3f") -> str:
    """Return `value` formatted, or an empty string if it was not measured."""
    return format(value, format_spec) if isinstance(value, int | float) else ""
