"""Calls the class or function that a `_target_` setting names."""

import inspect
from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, get_object, instantiate

from qpipe._utils.errors import QpipeError

# A `_target_` comes only from the user's recipe or command line, never from a model or data file. It names the user's
# own code, which no whitelist of qpipe's could list.
TRUST_CONFIGURATION = UNSAFE_DISABLE_EXECUTION_CHECKS


def call_target(section: str, target: str | None, arguments: Mapping[str, Any], binds_functions: bool = False) -> Any:
    """Import `target` and call it, or raise a QpipeError that names the setting.

    Args:
        section: The key of the settings that hold `_target_`, for the error message.
        target: The dotted name of a class or function.
        arguments: Its keyword arguments. Those with a `_target_` of their own are instantiated first.
        binds_functions: Bind a function to `arguments` without calling it. A class is still instantiated.
    """
    try:
        config = {"_target_": target, **arguments}
        if binds_functions and inspect.isfunction(get_object(str(target))):
            config.setdefault("_partial_", True)
        return instantiate(config, _convert_="all", _execution_whitelist_=TRUST_CONFIGURATION)
    except (InstantiationException, ImportError, ValueError) as error:
        raise QpipeError(f"{section}._target_: '{target}' failed: {error.__cause__ or error!r}") from error
