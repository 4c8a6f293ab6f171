"""The built-in detector."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from qpipe.data.dataset import Dataset
from qpipe.sources import hub
from qpipe.sources.registry import register_source
from qpipe.sources.source import CheckpointSource, ImageSize
from qpipe.tasks.registry import find_task_by_roles

if TYPE_CHECKING:
    from qpipe.ir.model import Model


@register_source("yolo")
class YoloSource(CheckpointSource):
    """A PAN neck and an anchor-free head on a timm backbone."""

    backbone: str = Field(description="A timm model with feature maps at strides 8, 16 and 32.")
    pretrained: bool = Field(default=True, description="Download the backbone's weights, unless `weights` is set.")
    width: PositiveInt = Field(default=64, description="The channels of the neck and the head.")

    @property
    def task(self) -> str:
        return find_task_by_roles(["boxes", "scores"]).name

    @property
    def uses_hub_weights(self) -> bool:
        return self.pretrained and not self.weights

    @property
    def is_cacheable(self) -> bool:
        return not self.uses_hub_weights or hub.names_weights(self.backbone)

    def get_cache_key(self) -> list[Path]:
        return hub.find_pretrained_files(self.backbone) if self.uses_hub_weights else []

    def load_model(self, dataset: Dataset, image_size: ImageSize) -> Model:
        from qpipe.sources.yolo.loading import load_detector

        return load_detector(self, dataset, image_size)
