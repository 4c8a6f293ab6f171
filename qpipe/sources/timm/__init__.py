"""Any timm classifier."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from qpipe.data.dataset import Dataset
from qpipe.sources import hub
from qpipe.sources.registry import register_source
from qpipe.sources.source import CheckpointSource, ImageSize
from qpipe.tasks.registry import find_task_by_roles

if TYPE_CHECKING:
    from qpipe.ir.model import Model


@register_source("timm")
class TimmSource(CheckpointSource):
    """A classifier with the preprocessing of its timm configuration."""

    name: str = Field(description="A timm model's name, `hf-hub:REPOSITORY` or `local-dir:PATH`.")
    pretrained: bool = Field(default=True, description="Download the model's weights, unless `weights` is set.")
    classes: list[str] | None = Field(
        default=None, description="The class names in output order. By default the model's own, or the data's."
    )

    @property
    def task(self) -> str:
        return find_task_by_roles(["logits"]).name

    @property
    def uses_hub_weights(self) -> bool:
        return self.pretrained and not self.weights

    @property
    def is_cacheable(self) -> bool:
        return not self.uses_hub_weights or hub.names_weights(self.name)

    def get_cache_key(self) -> list[Path]:
        reads_configuration = ":" in self.name
        return hub.find_pretrained_files(self.name) if self.uses_hub_weights or reads_configuration else []

    def load_model(self, dataset: Dataset, image_size: ImageSize) -> Model:
        from qpipe.sources.timm.loading import load_classifier

        return load_classifier(self, dataset, image_size)
