"""The base class of a source: the `model` section's settings, and how they become a captured model.

This module and each source's `__init__.py` import torch only inside methods, so that a cached run never loads it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, FilePath

from qpipe._utils.settings import Settings
from qpipe.data.dataset import Dataset
from qpipe.ir.signature import ModelSignature

if TYPE_CHECKING:
    import onnx_ir as ir
    from torch import nn

    from qpipe.ir.model import Model

type ImageSize = int | tuple[int, int] | None
type ModuleRestorer = Callable[[Model, nn.Module], nn.Module]


class DropInForm:
    """What an exported file needs in order to replace the source's own file in an application.

    `load_model` names the inputs and outputs in the signature, and sets `history.drop_in`. Both are saved with the
    model, so every later export gets this form, whichever source then loads it.

    Attributes:
        export_defaults: Values for the export settings that the user leaves at None.
        options: The JSON data that `load_model` recorded.
    """

    export_defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def create_metadata(self, signature: ModelSignature) -> dict[str, str]:
        """Return metadata entries for the ONNX file whose final inputs, outputs and classes `signature` gives."""
        return {}

    def adjust_graph(self, graph: ir.Graph, signature: ModelSignature) -> None:
        """Change how the finished ONNX `graph` declares its inputs and outputs, in place."""

    def complete_native_model(self, directory: Path, signature: ModelSignature) -> None:
        """Add what the application needs to `directory`, which holds the file in its runtime's own format."""


class Source(Settings):
    """A subclass adds its settings as fields, implements `load_model`, and is registered with `register_source`."""

    accepts_custom_data: ClassVar[bool] = False  # whether `load_model` can take its example from `data=custom`
    drop_in_form: ClassVar[type[DropInForm]] = DropInForm

    loader: str = Field(description="The name of the source.")
    dynamic_size: bool = Field(
        default=False, description="Capture the height and width as variables. A stage's `size` turns it on."
    )

    @classmethod
    def recognize_path(cls, path: Path) -> dict[str, Any] | None:
        """Return the settings that `model=PATH` stands for, or None if this source does not read `path`.

        It is called for every source before a run starts, so it must be quick, and must run no code from the file.
        """
        return None

    @property
    def task(self) -> str | None:
        """The task's name, where the settings alone decide it. It chooses the demo data."""
        return None

    @property
    def is_cacheable(self) -> bool:
        """Whether the settings and `get_cache_key` decide the model.

        If not, it is loaded on every run, and later nodes are keyed by the graph and weights that this gives.
        """
        return False

    def get_cache_key(self) -> Any:
        """Return what else decides a cacheable model, as plain data. A Path counts by its content."""
        return None

    def load_model(self, dataset: Dataset, image_size: ImageSize) -> Model:
        """Return the captured model, with its preprocessing, output roles and classes.

        Args:
            dataset: The run's data, whose classes a new head must have.
            image_size: `data.image_size`, which overrides the model's own size unless it is None.
        """
        raise NotImplementedError

    def create_loss(self, model: Model) -> Callable[..., Any] | None:
        """Return the source's own `loss(outputs, targets)`, or None for the task's. The `loss` setting replaces both.

        Args:
            model: The model to train, on its device. It descends from the result of `load_model`.
        """
        return None

    def write_checkpoint(self, model: Model, directory: Path, restore_module: ModuleRestorer) -> dict[str, Path]:
        """Write `model` in the source's own format, and return the files by name. By default there are none.

        Args:
            model: A float model that descends from the result of `load_model`.
            directory: The directory to write into.
            restore_module: `qpipe.restore_module`, which carries the model back into the captured module.
        """
        return {}


class CheckpointSource(Source):
    """A source that can read its weights from a file."""

    weights: FilePath | None = Field(default=None, description="A safetensors or `torch.save` file of weights.")
    trusted: bool = Field(default=False, description="Allow `weights` to be any pickle, which can run code.")
