"""Checks a teacher and optimizes it for inference: it would otherwise take longer than its small student's step."""

import torch

from qpipe._utils.errors import QpipeError
from qpipe.ir.layers import to_channels_last
from qpipe.ir.model import Model
from qpipe.ir.operators import LAYERS, aten, get_first_input
from qpipe.ir.signature import ModelSignature
from qpipe.passes.batch_norm_folding import fold_batch_norms

_IN_PLACE_ACTIVATIONS = {
    aten.relu.default: aten.relu_.default,
    aten.relu6.default: aten.relu6_.default,
    aten.silu.default: aten.silu_.default,
}


def check_teacher(teacher: ModelSignature, student: ModelSignature) -> None:
    """Raise QpipeError unless the two models read the same inputs, and their outputs mean the same."""
    # A teacher that takes any size runs at the student's.
    excluded_fields = {"preprocessing": {"size"}} if teacher.inputs[0].free else None
    for field in ("task", "classes", "preprocessing"):
        teacher_value = teacher.model_dump(include={field}, exclude=excluded_fields)
        student_value = student.model_dump(include={field}, exclude=excluded_fields)
        if teacher_value != student_value:
            raise QpipeError(f"`teacher` and the model to train must have the same {field}.")
    if teacher.task is None:
        teacher_names = [output.name for output in teacher.outputs]
        student_names = [output.name for output in student.outputs]
        if not set(teacher_names) <= set(student_names):
            raise QpipeError(f"`teacher` has the outputs {teacher_names}, but the model to train has {student_names}.")


def prepare_teacher(model: Model, device: torch.device) -> Model:
    """Return a copy of `model` on `device` that computes the same with fewer passes over memory."""
    teacher = model.copy().to(device)
    if not teacher.history.target:
        fold_batch_norms(teacher)
    for node in teacher.graph.nodes:
        if node.target in _IN_PLACE_ACTIVATIONS:
            producer = get_first_input(node)
            if producer.target in LAYERS and len(producer.users) == 1:
                node.target = _IN_PLACE_ACTIVATIONS[node.target]
    return to_channels_last(teacher)
