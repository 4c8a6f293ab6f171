"""Quantization settings."""

from typing import Literal

from pydantic import Field

from qpipe._utils.settings import Settings

Method = Literal["minmax", "percentile", "entropy", "mse"]


class Precision(Settings):
    """How a layer's weights and its input are quantized."""

    weight_bits: Literal[4, 8, 16] = Field(
        default=8, description="The bits of a weight; only 8 has fast kernels, and 4 makes the file smaller."
    )
    activation_bits: Literal[4, 8, 16] = Field(
        default=8, description="The bits of a layer's input; only 8 has fast kernels."
    )
    per_channel: bool = Field(
        default=True, description="Whether each filter has its own weight scale; an activation always has one scale."
    )
    symmetric: bool = Field(
        default=False, description="Whether activation ranges are centred on zero, as those of weights always are."
    )


class QuantizeSettings(Precision):
    """The settings of `quantize`. The inherited ones apply to every layer that `layers` does not name."""

    method: Method = Field(default="mse", description="How an activation's range is chosen from its histogram.")
    percentile: float = Field(
        default=99.99, gt=50, le=100, description="The percentile at which `method=percentile` clips each end."
    )
    equalize: bool = Field(
        default=True, description="Whether to even out the ranges of the channels of each layer's input."
    )
    correction: Literal["none", "bias", "batchnorm"] = Field(
        default="batchnorm",
        description="What is restored in each layer's output channels: `bias` the mean, `batchnorm` also the "
        "standard deviation.",
    )
    rounding: Literal["nearest", "auto", "learned"] = Field(
        default="auto",
        description="How weights are rounded; `auto` learns the rounding only for filters of up to 600 weights.",
    )
    layers: dict[str, Precision] = Field(
        default={}, description="Precision settings by module name or glob, where a later entry wins."
    )
    exclude: list[str] = Field(default=[], description="The module names or globs of layers that stay in float.")
    max_drop: float | None = Field(
        default=None,
        ge=0,
        description="The most that the task's metric may worsen; the fewest layers that achieve it stay in float.",
    )
    max_damage: float | None = Field(
        default=0.25,
        gt=0,
        description="The relative error of the raw predictions above which the most sensitive layers stay in float.",
    )
    sensitivity: bool = Field(
        default=False, description="Whether to report the damage of each layer when it alone is quantized."
    )
