"""What a stage can ask for while it runs."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpipe._utils.cpus import get_cpu_count
from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset, draw_samples, remap_classes
from qpipe.data.settings import DataSettings
from qpipe.pipeline.result import Job, Result
from qpipe.tasks.registry import get_task_class, has_labels_for

if TYPE_CHECKING:
    import torch

    from qpipe.ir.model import Model
    from qpipe.ir.signature import ModelSignature
    from qpipe.training.process_group import DistributedProcessGroup


@dataclass(frozen=True)
class Context:
    """The second argument of every stage."""

    job: Job
    dataset: Dataset
    data: DataSettings
    target: str
    device_name: str
    seed: int
    ranks: DistributedProcessGroup | None = None  # the processes that run this node together

    @property
    def folder(self) -> Path:
        """The output directory, where the stage writes its files."""
        return self.job.output_directory

    @property
    def progress(self) -> Path:
        """A directory that is still there when a killed or failed node runs again."""
        directory = self.job.progress or self.folder / "progress"
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    @property
    def inputs(self) -> dict[str, Result]:
        """The results of the nodes that the stage reads, by the setting that names them."""
        return self.job.inputs

    def log(self, step: int, values: dict[str, float]) -> None:
        """Add a step to the node's curves in MLflow."""
        self.job.log(step, values)

    @property
    def device(self) -> torch.device:
        """The device that the `device` setting names."""
        import torch

        default_name = "cuda" if torch.cuda.is_available() else "cpu"
        try:  # a tensor's device has its index, which torchrun makes differ between the ranks
            return torch.zeros(1, device=default_name if self.device_name == "auto" else self.device_name).device
        except (RuntimeError, AssertionError) as error:
            raise QpipeError(f"device={self.device_name} is not available: {str(error).splitlines()[0]}") from None

    def initialize_torch(self) -> None:
        """Seed torch, for repeatable results, and hold its threads to this job's CPUs."""
        import torch

        torch.manual_seed(self.seed)
        # torch counts the host's cores, whatever the container's quota and the other jobs of a sweep.
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))

    def model(self, setting: str = "input") -> Model:
        """Return the model of the node that `setting` names, on the device. Also seeds torch."""
        from qpipe.ir.storage import load

        self.initialize_torch()
        return load(self.inputs[setting].files["model"]).to(self.device)

    def has_labels(self, signature: ModelSignature) -> bool:
        """Return whether the data has labels for the task of the model with `signature`."""
        return has_labels_for(get_task_class(signature.task), self.dataset)

    def get_dataset(self, signature: ModelSignature) -> Dataset:
        """Return the dataset with its labels numbered as the model's classes."""
        return remap_classes(self.dataset, signature.classes)

    def batches(self, model: Model, count: int) -> Iterator[dict[str, Any]]:
        """Yield batches of keyword arguments for `model`, from `count` training samples drawn at random."""
        from qpipe.ir.structure import to_keyword_arguments
        from qpipe.tasks.loading import create_loader

        for batch in create_loader(draw_samples(self.dataset.train, count, self.seed), model.signature):
            yield to_keyword_arguments(model.signature, batch.inputs)

    def iterate_losses(self, model: Model) -> Iterator[torch.Tensor]:
        """Yield the model's loss on a few training batches, to take gradients of."""
        from qpipe.training.importance import iterate_sample_losses

        return iterate_sample_losses(model, self.get_dataset(model.signature).train, self.seed)

    def score(self, model: Model) -> dict[str, float]:
        """Return the task's metrics on the validation split; none without labels."""
        from qpipe.evaluation.scoring import score_model

        return score_model(model, self.get_dataset(model.signature).val) if self.has_labels(model.signature) else {}

    def result(self, model: Model, metrics: dict[str, float] | None = None) -> Result:
        """Save `model`, and its report if it has one, as the node's result."""
        from qpipe.ir.storage import save

        files = {"model": self.folder / "model"}
        save(model, files["model"])
        if model.report:
            files["report"] = self.folder / "report.json"
            files["report"].write_text(json.dumps(model.report, indent=2) + "\n")
        return Result(metrics or {}, files)
