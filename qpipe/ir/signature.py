"""A model's inputs and outputs, and what they mean. The signature is saved with the graph and in every ONNX file."""

from typing import Any, Self

from pydantic import Field, field_validator

from qpipe._utils.settings import Settings
from qpipe.ir.preprocessing import Preprocessing

UNUSED_ROLE = "unused"
# A role with this prefix marks an input of the source's own loss. It stays in the graph, and is never exported.
SOURCE_ROLE_PREFIX = "source_"
# An output whose role has this prefix holds the best rows of the output with CANDIDATES_ROLE.
SELECTED_ROLE_PREFIX = "selected_"
CANDIDATES_ROLE = "candidates"
# Every other role is defined by a task.


def is_source_role(role: str | None) -> bool:
    """Return whether an output with `role` only feeds the source's own loss."""
    return role is not None and role.startswith(SOURCE_ROLE_PREFIX)


class Suppression(Settings):
    """How non-maximum suppression turns raw boxes into detections."""

    score_threshold: float = Field(default=0.25, ge=0, lt=1, description="Boxes with no higher score are dropped.")
    iou_threshold: float = Field(
        default=0.65, gt=0, le=1, description="A box that overlaps a better one of its class by more is dropped."
    )
    max_detections: int = Field(default=300, gt=0, le=100_000, description="The most detections in one image.")


class InputSpec(Settings):
    """One tensor input. Its range replaces the example, which may be private and is not stored."""

    name: str
    shape: tuple[int | None, ...]  # None marks the batch axis
    free: tuple[int, ...] = ()  # the axes of the height and width, if `shape` only gives an example of them
    dtype: str
    low: float
    high: float


class OutputSpec(Settings):
    """One tensor output."""

    name: str
    role: str | None = None  # its meaning to the model's task
    deployed: bool = True  # False for an output that only feeds the loss, which exported files leave out
    exposed: bool = False  # by `as_output`: exported files have it, but the model's return value does not


class ModelSignature(Settings):
    """The interface of a model or of an exported file."""

    inputs: tuple[InputSpec, ...]
    outputs: tuple[OutputSpec, ...]
    # How the arguments and the return value nest around the tensors; see ir/structure.py.
    arguments: dict[str, Any]
    positional: tuple[str, ...]
    results: Any

    task: str | None = None  # the name of a registered task
    task_options: dict[str, Any] = Field(default_factory=dict)  # JSON data, whose keys the task defines
    preprocessing: Preprocessing | None = None
    classes: tuple[str, ...] | None = None
    # The steps that an exported file has embedded.
    takes_pixels: bool = False
    suppression: Suppression | None = None

    @field_validator("outputs")
    @classmethod
    def _mark_source_outputs(cls, outputs: tuple[OutputSpec, ...]) -> tuple[OutputSpec, ...]:
        return tuple(
            output.model_copy(update={"deployed": False}) if is_source_role(output.role) else output
            for output in outputs
        )

    @property
    def dynamic_batch(self) -> bool:
        return any(None in spec.shape for spec in self.inputs)

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return self.parse({**dict(self), **changes})
