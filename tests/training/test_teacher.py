import pytest
import torch
from torch import nn

import qpipe
from qpipe.ir.operators import get_module_name
from qpipe.training.features import select_feature_layers
from qpipe.training.teacher import prepare_teacher
from tests.helpers import Net, capture_module, compute_difference, create_block, create_images, list_operator_names
from tests.training.utils import train_briefly


def test_a_prepared_teacher_is_equivalent_to_its_model():
    def forward(module, inputs):
        shared = module.inner(module.stem(inputs))
        return torch.relu(shared) + shared

    model = capture_module(Net(forward, stem=create_block(3, 8), inner=nn.Conv2d(8, 8, 1)))
    teacher = prepare_teacher(model, model.device)
    assert compute_difference(model, teacher, create_images()) < 1e-5
    assert "batch_norm" not in list_operator_names(teacher)
    assert "batch_norm" in list_operator_names(model)


def test_a_teacher_with_other_classes_is_refused(model, dataset):
    teacher = qpipe.describe(model, classes=model.signature.classes[::-1])
    with pytest.raises(qpipe.QpipeError, match="must have the same classes"):
        train_briefly(model, dataset, teacher=teacher)


def test_features_are_matched_after_the_backbone_and_after_the_neck(detector):
    student = qpipe.speedup(qpipe.prune(detector, 0.5))
    node_names = select_feature_layers(student, prepare_teacher(detector, detector.device), 64)
    module_names = {get_module_name(node) for node in student.graph.nodes if node.name in node_names}
    assert {"locate.0.0.0", "locate.1.0.0", "locate.2.0.0"} < module_names
    assert any(name.startswith(("backbone", "neck.lateral")) for name in module_names)
