"""The `data` section of the configuration."""

import os
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from qpipe._utils.settings import Settings

_FILE_FORMATS = ("coco", "yolo", "voc", "imagefolder", "images", "masks", "pairs")
# The formats that use each setting. Any other format refuses it.
_FORMATS_BY_SETTING = {
    "train": (*_FILE_FORMATS, "custom"),
    "val": (*_FILE_FORMATS, "custom"),
    "val_fraction": (*_FILE_FORMATS, "custom"),
    "image_size": (*_FILE_FORMATS, "demo"),
    "ignore_value": ("masks",),
    "target": ("custom",),
    "arguments": ("custom",),
    "max_batches": ("custom",),
}


class DataSettings(Settings):
    """Where the training and validation samples come from."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a split may be named 2024

    format: Literal["coco", "yolo", "voc", "imagefolder", "images", "masks", "pairs", "demo", "custom"] = Field(
        description="The dataset's format, which `data=NAME` sets."
    )
    root: Path | None = Field(default=None, description="The dataset's directory, or for `yolo` its YAML file.")
    train: str | None = Field(
        default=None, description="The split to train and calibrate on; by default the one with a usual name."
    )
    val: str | None = Field(
        default=None, description="The split to validate on; by default the validation split, or else the test split."
    )
    val_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The fraction of the training split that is held out if no split validates; by default 0.2.",
    )
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        default=None, description="The input size, as a side or `[height, width]`; by default the model's own."
    )
    ignore_value: NonNegativeInt | None = Field(
        default=None, description="For `masks`, the value of unlabelled pixels; by default 255, except in binary masks."
    )
    workers: NonNegativeInt | None = Field(
        default=None, description="Threads that prepare batches; by default a quarter of this job's CPUs, up to 8."
    )
    target: str | None = Field(
        default=None,
        alias="_target_",
        description="For `custom`, a function that returns an iterable of batches, or a dict with one for each split.",
    )
    arguments: dict[str, Any] = Field(default={}, description="For `custom`, the keyword arguments of `_target_`.")
    max_batches: PositiveInt | None = Field(
        default=None, description="For `custom`, the number of batches to read from each split; by default all."
    )

    @property
    def root_directory(self) -> Path | None:
        """`root` without `..` components, or its directory if it is a file."""
        if self.root is None:
            return None
        return Path(os.path.normpath(self.root.parent if self.root.is_file() else self.root))

    @property
    def requests_holdout(self) -> bool:
        """Whether validation samples are to be held out of `train`, whatever other splits exist."""
        return self.train is not None and self.val_fraction is not None

    @property
    def sample_noun(self) -> str:
        """What the samples are called in messages."""
        return "batches" if self.format == "custom" else "images"

    def describe_source(self) -> str:
        """Return the setting that names the data, with its value, for messages."""
        return f"data.root '{self.root}'" if self.root else f"data._target_ '{self.target}'"

    @field_validator("root", mode="before")
    @classmethod
    def _resolve_root(cls, root: Any) -> Path | None:
        if root is None or root == "":
            return None
        path = Path(str(root)).expanduser().absolute()
        if not path.exists():
            raise ValueError("no such file or directory")
        return path

    @field_validator("train", "val")
    @classmethod
    def _normalize_split_name(cls, name: str | None) -> str | None:
        return None if name is None else PurePath(name).as_posix()

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if self.format == "custom" and not self.target:
            raise ValueError("set data._target_ to the function that returns the batches")
        if self.format not in _FILE_FORMATS and self.root:
            raise ValueError(f"data.root needs its format too: add data=NAME, one of {', '.join(_FILE_FORMATS)}")
        if self.format in _FILE_FORMATS and not self.root:
            raise ValueError(f"set data.root to the directory of the {self.format} dataset")
        return self

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        for name, formats in _FORMATS_BY_SETTING.items():
            field = type(self).model_fields[name]
            if self.format not in formats and getattr(self, name) != field.default:
                raise ValueError(
                    f"data.{field.alias or name} has no effect on data={self.format}; it is for {', '.join(formats)}"
                )
        if self.val is not None and self.val_fraction is not None:
            raise ValueError("data.val_fraction has no effect when data.val names the validation split; remove one")
        return self


Fraction = Annotated[float, Field(ge=0, le=1)]


class Augmentation(Settings):
    """Random changes to training images."""

    mosaic: Fraction = Field(default=0.5, description="For detection, the probability of tiling four images into one.")
    scale: float = Field(default=0.4, ge=0, lt=1, description="The largest relative change of an image's scale.")
    translate: Fraction = Field(
        default=0.1, description="The largest shift, as a fraction of each side; classification crops instead."
    )
    degrees: float = Field(default=0, ge=0, le=180, description="The largest rotation; not used for classification.")
    flip: Fraction = Field(default=0.5, description="The probability of a horizontal flip.")
    hsv: tuple[Fraction, Fraction, Fraction] = Field(
        default=(0.015, 0.4, 0.3), description="The largest relative changes of hue, saturation and value."
    )
