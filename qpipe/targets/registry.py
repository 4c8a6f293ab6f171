"""Registers targets."""

from typing import TYPE_CHECKING

from qpipe._utils.registry import Registry

if TYPE_CHECKING:
    from qpipe.targets.target import Target

TARGETS: Registry[type[Target]] = Registry("target", "qpipe.targets")
register_target = TARGETS.register
