"""Keeps secrets out of what Hydra itself writes: `.hydra/`, `multirun.yaml`, `--cfg` and its log lines.

Hydra writes these before it calls the task function or any callback, and has no hook for their content. So the two
functions through which they all pass are wrapped, for the rest of the process.
"""

import logging
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

import yaml
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

from qpipe._utils.secrets import redact_credentials, redact_secrets, register_setting


class SecretRedaction(Callback):
    """Installs the redaction in a launcher's worker processes, which unpickle Hydra's callbacks before each job."""

    def __init__(self) -> None:
        install_redaction()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


@cache
def install_redaction() -> None:
    """Make `OmegaConf.to_yaml` and every log record of this process omit secrets."""
    format_yaml = OmegaConf.to_yaml
    create_record = logging.getLogRecordFactory()

    @wraps(format_yaml)
    def format_redacted_yaml(*arguments: Any, **options: Any) -> str:
        return _redact_yaml(format_yaml(*arguments, **options))

    def create_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = create_record(*arguments, **options)
        try:
            message = record.getMessage()
        except TypeError, ValueError:  # the handler reports a malformed call
            return record
        redacted_message = redact_secrets(message)
        if redacted_message != message:
            record.msg = redacted_message
            record.args = ()
        return record

    OmegaConf.to_yaml = staticmethod(format_redacted_yaml)  # type: ignore[method-assign]
    logging.setLogRecordFactory(create_redacted_record)


def _redact_yaml(text: str) -> str:
    """Redact each scalar by itself, so that the document stays valid."""
    document = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    scalars = list(_iterate_scalars(document, ""))
    for key, scalar in scalars:
        register_setting(key, scalar.value)
    is_changed = False
    for _, scalar in scalars:
        redacted_value = redact_credentials(scalar.value)
        if redacted_value != scalar.value:
            scalar.value = redacted_value
            scalar.tag = "tag:yaml.org,2002:str"
            is_changed = True
    return yaml.serialize(document, allow_unicode=True) if document and is_changed else text


def _iterate_scalars(node: yaml.Node | None, key: str) -> Iterator[tuple[str, yaml.ScalarNode]]:
    if isinstance(node, yaml.ScalarNode):
        yield key, node
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _iterate_scalars(item, key)
    elif isinstance(node, yaml.MappingNode):
        for key_node, item in node.value:
            yield from _iterate_scalars(item, str(key_node.value))
