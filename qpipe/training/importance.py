"""The losses whose gradients give pruning its Taylor importance."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from qpipe.data.dataset import Sample, draw_samples
from qpipe.ir.model import Model
from qpipe.pruning.importance import compute_probe_loss
from qpipe.tasks.loading import Batch, create_loader
from qpipe.tasks.registry import get_task, map_outputs_by_role

IMPORTANCE_SAMPLE_COUNT = 128  # more samples rank channels more reliably, at one backward pass for each batch
_BATCH_SIZE = 4  # gradients cancel within a batch, so smaller batches estimate importance better, and take longer


def iterate_losses(model: Model, batches: Iterable[Batch], has_labels: bool) -> Iterator[Tensor]:
    """Yield the task's loss for each batch. Without labels or such a loss, yield a random projection of the outputs."""
    task = get_task(model.signature)
    for batch in batches:
        batch = batch.to(model.device)
        outputs = model.run(batch.inputs)
        loss = task.compute_loss(map_outputs_by_role(model.signature, outputs), batch) if has_labels else None
        yield compute_probe_loss(outputs) if loss is None else loss


def iterate_sample_losses(model: Model, samples: Sequence[Sample], seed: int) -> Iterator[Tensor]:
    """Like `iterate_losses`, on a random subset of `samples`, whose labels are numbered as the model's classes."""
    subset = draw_samples(samples, IMPORTANCE_SAMPLE_COUNT, seed)
    has_labels = get_task(model.signature).get_label(subset[0]) is not None
    return iterate_losses(model, create_loader(subset, model.signature, _BATCH_SIZE), has_labels)
