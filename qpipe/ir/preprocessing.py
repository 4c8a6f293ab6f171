"""How an image becomes a model's input."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from qpipe._utils.settings import Settings


def _expand_size(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


# Height and width, or one number for both.
Size = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_expand_size)]

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_CHANNEL_COUNTS = {"rgb": 3, "bgr": 3, "gray": 1, "rgba": 4}
# ImageNet has no such images, so grey takes the mean of its colours, and alpha stays within -1 to 1.
_DEFAULT_NORMALIZATIONS: dict[str, dict[str, Any]] = {
    "gray": {"mean": (0.449,), "std": (0.226,)},
    "rgba": {"mean": (*_IMAGENET_MEAN, 0.5), "std": (*_IMAGENET_STD, 0.5)},
}


class Preprocessing(Settings):
    """Resize, order the channels, then compute (pixel / 255 - mean) / std."""

    size: Size = Field(default=(224, 224), description="The input's height and width, or one number for both.")
    resize: Literal["crop", "letterbox", "letterbox_top_left", "stretch", "stretch_crop", "letterbox_crop", "none"] = (
        Field(
            default="crop",
            description="How an image gets that size. `crop`, `stretch_crop` and `letterbox_crop` scale it to cover, "
            "fill or fit within `size / crop_fraction`, and keep the centre. `none` crops or pads it unscaled.",
        )
    )
    crop_fraction: PositiveFloat = Field(default=0.875, description="The fraction of each side that a crop keeps.")
    interpolation: Literal["bilinear", "bicubic"] = Field(default="bilinear", description="The resampling filter.")
    channels: Literal["rgb", "bgr", "gray", "rgba"] = Field(default="rgb", description="The input's channels.")
    mean: tuple[float, ...] = Field(default=_IMAGENET_MEAN, description="Each channel's mean, on a scale of 0 to 1.")
    std: tuple[PositiveFloat, ...] = Field(
        default=_IMAGENET_STD, description="Each channel's standard deviation, on a scale of 0 to 1."
    )

    @property
    def channel_count(self) -> int:
        return _CHANNEL_COUNTS[self.channels]

    @model_validator(mode="after")
    def _fit_normalization_to_channels(self) -> Self:
        for name in ("mean", "std"):
            values = getattr(self, name)
            if name not in self.model_fields_set:
                values = _DEFAULT_NORMALIZATIONS.get(self.channels, {}).get(name, values)
            if len(values) == 1:
                values *= self.channel_count
            if len(values) != self.channel_count:
                raise ValueError(
                    f"channels={self.channels} needs 1 or {self.channel_count} values in `{name}`, not {len(values)}"
                )
            # Bypasses `frozen`, and leaves the field unset so that a task's default can still replace it.
            vars(self)[name] = values
        return self
