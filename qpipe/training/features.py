"""Distils a teacher's feature maps into a student whose layers may be narrower (Romero et al., FitNets, 2015)."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from qpipe._utils.regression import solve_ridge_regression
from qpipe.ir.model import Model
from qpipe.ir.operators import CONVOLUTIONS, get_first_input
from qpipe.ir.shapes import trace_shapes

_RESOLUTION_COUNT = 3  # finer maps cost more to regress, and hold less of the task's meaning
_MIN_PIXELS_PER_CHANNEL = 4  # in a batch; with fewer, a linear map would fit any features to any others
_RIDGE_PENALTY = 1e-3  # a larger one conditions the regression better, and overstates the loss


def select_feature_layers(student: Model, teacher: Model, batch_size: int) -> set[str]:
    """Return the names of convolutions that both models have, whose inputs are the feature maps to match.

    The maps are at the coarsest resolutions. A map that several convolutions read is the result of a backbone or a
    neck, so the first and last such map represent a resolution. Without any, its last map does.
    """
    teacher_layer_names = {node.name for node in teacher.graph.nodes if node.target in CONVOLUTIONS}
    student = student.copy(share_tensors=True)  # in eval mode
    shapes = trace_shapes(student, batch_size=1)
    layers_by_pixel_count: dict[int, list[fx.Node]] = defaultdict(list)
    for node in student.graph.nodes:
        if node.target not in CONVOLUTIONS or node.name not in teacher_layer_names:
            continue
        feature_node = get_first_input(node)
        channel_count = shapes[feature_node][1]
        pixel_count = shapes[feature_node][2:].numel()
        if feature_node.op != "placeholder" and batch_size * pixel_count >= _MIN_PIXELS_PER_CHANNEL * channel_count:
            layers_by_pixel_count[pixel_count].append(node)

    selected_layers = []
    for pixel_count in sorted(layers_by_pixel_count)[:_RESOLUTION_COUNT]:
        layers = layers_by_pixel_count[pixel_count]
        branch_layers = [layer for layer in layers if _has_shared_input(layer)]
        selected_layers += [branch_layers[0], branch_layers[-1]] if branch_layers else [layers[-1]]
    name_by_feature_node = {get_first_input(layer): layer.name for layer in selected_layers}
    return set(name_by_feature_node.values())


def compute_feature_loss(student_features: Mapping[str, Tensor], teacher_features: Mapping[str, Tensor]) -> Tensor:
    """Return the mean fraction of the teacher's variance that no linear map of the student's channels explains.

    The map is solved for in each batch, so there is no adapter to train, store or synchronize between ranks.
    """
    unexplained_fractions = []
    for name, feature_map in student_features.items():
        student_rows = _to_centred_rows(feature_map)
        teacher_rows = _to_centred_rows(teacher_features[name])
        projection = solve_ridge_regression(student_rows, teacher_rows, _RIDGE_PENALTY)
        squared_error = (student_rows @ projection - teacher_rows).square().sum()
        unexplained_fractions.append(squared_error / teacher_rows.square().sum().clamp_min(1e-12))
    return torch.stack(unexplained_fractions).mean()


def _has_shared_input(layer: fx.Node) -> bool:
    return sum(user.target in CONVOLUTIONS for user in get_first_input(layer).users) > 1


def _to_centred_rows(feature_map: Tensor) -> Tensor:
    """Return [pixels, channels], with zero mean in each channel."""
    rows = feature_map.float().movedim(1, -1).flatten(0, -2)
    return rows - rows.mean(0)
