"""The settings of `rewrite`."""

from typing import Literal

from pydantic import Field

from qpipe._utils.settings import Settings
from qpipe.ir.preprocessing import Size


class RewriteSettings(Settings):
    """Which graph rewrites to apply before training."""

    merge_branches: bool = Field(
        default=True, description="Merge parallel RepVGG-style branches into one convolution, which is exact."
    )
    activation: Literal["relu", "relu6"] | None = Field(
        default="relu",
        description="What replaces SiLU and similar activations after a convolution; null keeps them.",
    )
    exclude: list[str] = Field(default=[], description="Names or globs of the modules whose activations stay.")
    size: Size | None = Field(
        default=None, description="A new side, or [height, width], for the input of a model with a dynamic size."
    )
