"""The user's own module."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset
from qpipe.ir.preprocessing import Preprocessing
from qpipe.sources.registry import register_source
from qpipe.sources.source import CheckpointSource, ImageSize
from qpipe.tasks.registry import find_task_by_roles

if TYPE_CHECKING:
    from qpipe.ir.model import Model


@register_source("custom")
class CustomSource(CheckpointSource):
    """Keys other than these fields are keyword arguments of `_target_`."""

    model_config = ConfigDict(extra="allow")
    accepts_custom_data = True

    target: str | None = Field(
        default=None, alias="_target_", description="The class or function that builds the module."
    )
    trained: bool | None = Field(
        default=None,
        description="Whether the model has learned its task. By default, whether `weights` or `_target_` loads them.",
    )
    preprocessing: Preprocessing = Field(
        default=Preprocessing(), description="How an image becomes the input. The task decides what is left unset."
    )
    outputs: list[str] | Literal["generic"] | None = Field(
        default=None,
        description="The roles of the first outputs, or `generic` for none. By default the data and shapes decide.",
    )
    classes: list[str] | str | int | None = Field(
        default=None,
        description="The class names in output order, or the module's attribute that holds them. "
        "A number is an argument of `_target_`.",
    )

    task_options: dict[str, Any] = Field(
        default={}, description="Options of the task, such as a pose model's `keypoint_shape`."
    )

    @model_validator(mode="after")
    def _check_target_and_roles(self) -> Self:
        if not self.target and not self.weights:
            raise ValueError("set model._target_ to the class or function that builds the model")
        if isinstance(self.outputs, list):
            try:
                find_task_by_roles(self.outputs)
            except QpipeError as error:
                raise ValueError(f"model.outputs: {error}") from None
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of `_target_`."""
        arguments = dict(self.model_extra or {})
        if isinstance(self.classes, int):
            arguments["classes"] = self.classes
        return arguments

    @property
    def task(self) -> str | None:
        return find_task_by_roles(self.outputs).name if isinstance(self.outputs, list) else None

    def load_model(self, dataset: Dataset, image_size: ImageSize) -> Model:
        from qpipe.sources.custom.loading import load_custom_model

        return load_custom_model(self, dataset, image_size)
