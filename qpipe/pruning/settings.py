"""The settings of `prune`."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from qpipe._utils.settings import Settings

Importance = Literal["magnitude", "l1", "l2", "fpgm", "bn_scale", "taylor"]

# The most samples that pruning takes from a dataset or an iterator. More cost memory and barely change the result.
MAX_SAMPLE_COUNT = 512
_BUDGET_NAMES = ("ratio", "macs", "parameters", "latency_ms", "speedup")
_DEFAULT_RATIO = 0.3
_YAML_VALUE_OF_2_4 = 124  # YAML reads an unquoted 2:4 as a base-60 number


class PruneSettings(Settings):
    """What to prune, and by how much. The budget is one of the first five fields."""

    ratio: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="The fraction of channels, or of single weights, to remove; 0.3 if no budget is set.",
    )
    macs: float | None = Field(
        default=None, gt=0, le=1, description="The largest fraction of the multiply-accumulates to keep."
    )
    parameters: float | None = Field(
        default=None, gt=0, le=1, description="The largest fraction of the parameters to keep."
    )
    latency_ms: PositiveFloat | None = Field(
        default=None, description="The highest latency of the final int8 file, on this machine at batch size 1."
    )
    speedup: PositiveFloat | None = Field(
        default=None, description="The lowest speedup of the final int8 file over the float file."
    )

    pattern: Literal["channels", "unstructured", "2:4"] = Field(
        default="channels", description="Whether to remove whole channels, single weights, or two of every four."
    )
    importance: Importance | None = Field(
        default=None, description="How channels are scored; by default `taylor` with data, and otherwise `magnitude`."
    )
    scope: Literal["layer", "global"] = Field(
        default="layer", description="Whether every layer loses the same fraction, or all are ranked together."
    )
    schedule: Literal["one_shot", "linear", "cubic"] = Field(
        default="one_shot", description="Whether to prune at once, or gradually during the next `train` node."
    )
    align: PositiveInt | None = Field(
        default=None, description="Pruned widths are multiples of this; by default the target's alignment."
    )
    refit: bool = Field(
        default=True,
        description="With data and `one_shot`, refit the remaining weights by least squares to the original outputs.",
    )
    remove_blocks: bool = Field(default=True, description="Let a latency budget remove whole residual blocks.")
    merge_stem: bool = Field(
        default=True, description="Let a latency budget merge the first layers into one, if that loses less accuracy."
    )
    include: list[str] = Field(
        default=[], description="Names or globs of the layers whose outputs may be pruned; by default all."
    )
    exclude: list[str] = Field(default=[], description="Names or globs of the layers whose outputs keep their width.")

    @model_validator(mode="before")
    @classmethod
    def _parse_unquoted_pattern(cls, values: dict[str, object]) -> dict[str, object]:
        return {**values, "pattern": "2:4"} if values.get("pattern") == _YAML_VALUE_OF_2_4 else values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        budget_names = [name for name in _BUDGET_NAMES if getattr(self, name) is not None]
        if len(budget_names) > 1:
            raise ValueError(f"set only one of {' and '.join(budget_names)}")
        needs_channels = set(budget_names) - {"ratio"} or self.importance in ("fpgm", "bn_scale")
        if needs_channels and self.pattern != "channels":
            raise ValueError(f"pattern={self.pattern} takes `ratio`, and an importance that scores single weights")
        if self.pattern == "2:4" and self.ratio not in (None, 0.5):
            raise ValueError("pattern=2:4 always removes half of the weights; leave `ratio` unset")
        return self

    def resolve_importance(self, has_data: bool) -> Self:
        """Return a copy in which an unset `importance` has its default."""
        default = "taylor" if has_data and self.pattern == "channels" else "magnitude"
        return self.model_copy(update={"importance": self.importance or default})

    @property
    def has_latency_budget(self) -> bool:
        return bool(self.latency_ms or self.speedup)

    @property
    def may_merge_stem(self) -> bool:
        can_refit = self.refit and self.schedule == "one_shot"
        return self.has_latency_budget and self.merge_stem and can_refit and not self.include

    @property
    def removed_fraction(self) -> float:
        """The fraction of channels, weights, MACs or parameters that the budget removes."""
        if kept_fraction := self.macs or self.parameters:
            return 1 - kept_fraction
        return _DEFAULT_RATIO if self.ratio is None else self.ratio
