"""Export settings."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from qpipe._utils.settings import Settings
from qpipe.ir.preprocessing import Size
from qpipe.ir.signature import Suppression

MIN_OPSET = 13
MAX_OPSET = 23
BIT_WIDTH_OPSET_REQUIREMENTS = {"4-bit and 16-bit quantization": 21}


class ExportSettings(Suppression):
    """The form of an ONNX file."""

    opset: int | None = Field(
        default=None,
        ge=MIN_OPSET,
        le=MAX_OPSET,
        description="The file's opset; by default the lowest that decomposes no operator.",
    )
    batch: PositiveInt | Literal["dynamic"] | None = Field(
        default=None, description="The batch size; by default dynamic, if the model allows it."
    )
    size: Size | Literal["dynamic"] | None = Field(
        default=None,
        description="The input's height and width, one number for both, or `dynamic`; by default the captured size.",
    )
    fp16: bool = Field(default=False, description="Whether float layers compute in half precision.")
    preprocess: bool = Field(default=False, description="Whether the file takes uint8 pixels and normalizes them.")
    nms: Literal["batch", "flat"] | None = Field(
        default=None, description="Embeds decoding and non-maximum suppression, with this layout of the detections."
    )
    float_where_slower: bool = Field(
        default=True, description="Whether regions that are measured to be slower in integers compute in float."
    )

    @model_validator(mode="after")
    def _require_nms_for_thresholds(self) -> Self:
        for name, field in Suppression.model_fields.items():
            if not self.nms and getattr(self, name) != field.default:
                raise ValueError(f"{name} needs nms=batch or nms=flat")
        return self


class TestcaseSettings(Settings):
    """The contents of a test case."""

    gradients: bool = Field(default=False, description="Whether each data set holds the parameters' gradients.")
    strip: bool = Field(default=False, description="Whether large tensors are replaced by their mean and variance.")
    data_sets: PositiveInt = Field(default=1, description="The number of data sets, each from one training sample.")
    metadata: dict[str, Any] | None = Field(default=None, description="JSON data to store in `meta.json`.")
