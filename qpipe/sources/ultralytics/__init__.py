"""An ultralytics checkpoint, read through the user's own installation of that package."""

import importlib.util
import zipfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, FilePath, model_validator

from qpipe.data.dataset import Dataset
from qpipe.ir.preprocessing import Preprocessing
from qpipe.sources.registry import register_source
from qpipe.sources.source import CheckpointSource, ImageSize, ModuleRestorer
from qpipe.sources.ultralytics.drop_in import UltralyticsDropInForm

if TYPE_CHECKING:
    from qpipe.ir.model import Model

_PACKAGE = "ultralytics"


@register_source("ultralytics")
class UltralyticsSource(CheckpointSource):
    """A YOLO checkpoint, which gives the task, size, classes, preprocessing, augmentation and loss."""

    drop_in_form = UltralyticsDropInForm

    weights: FilePath = Field(description="The checkpoint, a `.pt` file.")
    preprocessing: Preprocessing = Field(
        default=Preprocessing(), description="How an image becomes the input. The checkpoint decides what is unset."
    )
    classes: list[str] | None = Field(
        default=None, description="New names for the checkpoint's classes, in output order."
    )
    end2end: bool = Field(
        default=False, description="Use the NMS-free head of YOLOv10 or YOLO26, as ultralytics' `nms=False` does."
    )

    @model_validator(mode="after")
    def _require_package(self) -> Self:
        if importlib.util.find_spec(_PACKAGE) is None:
            raise ValueError(f"reading '{self.weights}' needs the package {_PACKAGE}: pip install {_PACKAGE}")
        return self

    @classmethod
    def recognize_path(cls, path: Path) -> dict[str, Any] | None:
        try:
            with zipfile.ZipFile(path) as archive:
                pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        except OSError, zipfile.BadZipFile:
            return None
        # A pickle spells out the module of each class, so nothing has to be unpickled.
        return {"weights": str(path)} if any(b"ultralytics." in content for content in pickles) else None

    @property
    def is_cacheable(self) -> bool:
        return not self.trusted  # a trusted checkpoint may run any code, which the key does not cover

    def get_cache_key(self) -> list[str]:
        return [distribution.version for distribution in metadata.distributions(name=_PACKAGE)]

    def load_model(self, dataset: Dataset, image_size: ImageSize) -> Model:
        from qpipe.sources.ultralytics.loading import load_model

        return load_model(self, dataset, image_size)

    def create_loss(self, model: Model) -> Callable[..., Any] | None:
        from qpipe.sources.ultralytics.loss import create_loss

        return create_loss(self, model)

    def write_checkpoint(self, model: Model, directory: Path, restore_module: ModuleRestorer) -> dict[str, Path]:
        from qpipe.sources.ultralytics.restoration import write_checkpoint

        path = directory / "model.pt"
        write_checkpoint(self, model, path, restore_module)
        return {"pt": path}
