"""The top-level settings of a run."""

from pathlib import Path

from pydantic import Field

from qpipe._utils.settings import Settings
from qpipe.pipeline.goal import GoalSettings
from qpipe.pipeline.tracking import TrackingSettings
from qpipe.targets.target import DEFAULT_TARGET

# The sections whose classes come from plug-ins or from layers that know models.
SECTION_NAMES = ("model", "data", "hardware", "stages")


class RunSettings(Settings):
    goal: GoalSettings = Field(default=GoalSettings(), description="What the recipe's nodes must achieve.")
    tracking: TrackingSettings = Field(default=TrackingSettings(), description="Where the run is logged.")
    target: str = Field(
        default=DEFAULT_TARGET,
        description="The runtime that the file is made for: `onnxruntime`, `openvino` or `tensorrt`.",
    )
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        description="Where PyTorch computes: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for a GPU if there is one.",
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="The seed of every random choice.")
    cache_dir: Path = Field(default=Path("outputs/cache"), description="The directory of the cache.")
    cache_max_gb: float | None = Field(
        default=20, ge=0, description="The size to which the cache is trimmed after each run; `null` is no limit."
    )
    plugins: list[str] = Field(
        default=[], description="Modules that register stages, tasks, metrics, sources, targets or hardware."
    )
    objective: str | list[str] | None = Field(
        default=None,
        description="What a sweep optimizes: `accuracy`, `latency`, `size`, `NODE.METRIC`, or a list of them.",
    )
    profile: bool = Field(default=False, description="Make every `train` node log a Chrome trace.")
    recipe_name: str | None = Field(
        default=None,
        description="The name under which the run and its files are recorded: by default the recipe file's.",
    )

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the keys that a configuration may have at its top level, and the full keys of the goal."""
        goal_keys = [f"goal.{name}" for name in GoalSettings.model_fields]
        return [*SECTION_NAMES, *cls.model_fields, "recipe", *goal_keys]
