"""Latency is simulated from a file's weight count, so no test depends on the machine's speed."""

import math
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import qpipe
from qpipe.hardware.runtimes import Kernel
from qpipe.pruning import budget, latency
from qpipe.pruning.costs import count_macs
from qpipe.pruning.mask_enforcement import MaskEnforcer
from qpipe.pruning.restoration import restore_module
from qpipe.pruning.stem import find_stem
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    count_parameters,
    create_block,
    create_chain,
    create_images,
    list_operator_names,
)

SLOW_LAYER = "node_conv2d_1"  # each of its weights takes ten times as long as another layer's


def simulate_kernels(path):
    graph = onnx.load(path).graph
    weight_costs = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":  # int8 is twice as fast as float
            weight_costs[node.output[0]] = weight_costs.get(node.input[0], 0) / 2
    kernels = []
    for node in graph.node:
        if node.op_type == "Conv":
            weights_per_ms = 1e3 if node.name == SLOW_LAYER else 1e4
            kernels.append(Kernel(node.name, "Conv", weight_costs[node.input[1]] / weights_per_ms, True))
    return kernels


def simulate_latency(path):
    return sum(kernel.milliseconds for kernel in simulate_kernels(path))


@pytest.fixture
def profiled_paths(monkeypatch):
    """Simulate the hardware, and return the list of the files that get profiled."""
    paths = []

    @dataclass
    class SimulatedSession:
        path: Path

        def profile(self, inputs):
            paths.append(self.path)
            return simulate_kernels(self.path)

    monkeypatch.setattr(latency, "open_session", lambda runtime, path: SimulatedSession(path))
    monkeypatch.setattr(
        budget, "measure_latencies", lambda sessions, *_: [simulate_latency(session.path) for session in sessions]
    )
    return paths


def measure_final_latency(masked_model):
    int8_model = qpipe.quantize(qpipe.speedup(masked_model), [create_images()], max_damage=None)
    qpipe.export(int8_model, "int8.onnx", float_where_slower=False)
    return simulate_latency("int8.onnx")


def test_a_budget_narrows_the_slowest_layers_and_profiles_are_cached(profiled_paths):
    model = capture_module(
        create_chain(
            create_block(3, 64), create_block(64, 64), create_block(64, 64), create_block(64, 64), nn.Conv2d(64, 4, 3)
        )
    )
    masked_model = qpipe.prune(model, latency_ms=8)
    assert 0.9 * 8 < measure_final_latency(masked_model) == masked_model.report["latency_ms"] <= 8
    widths = [width for _, width in qpipe.speedup(masked_model).report["widths"].values()]
    assert max(widths[:2]) < min(widths[2:4])

    qpipe.export(model, "float.onnx")
    assert 4 <= simulate_latency("float.onnx") / measure_final_latency(qpipe.prune(model, speedup=4, align=4)) < 4.4

    profile_count = len(profiled_paths)
    with pytest.raises(qpipe.QpipeError, match=r"cannot be met.*takes 1\.\d+ ms.*Increase latency_ms"):
        qpipe.prune(model, latency_ms=0.1)
    assert count_parameters(qpipe.speedup(qpipe.prune(model, latency_ms=100))) == count_parameters(model)
    assert len(profiled_paths) == profile_count > 0


def test_a_schedule_ends_at_the_planned_widths():
    model = capture_module(create_chain(create_block(3, 32), create_block(32, 32), nn.Conv2d(32, 4, 1)))
    model = qpipe.prune(model, speedup=1e-3, schedule="cubic")  # on the real runtime, and met by any machine
    plan = model.history.pending_pruning
    assert plan["widths"] == [32, 32]
    model.history = model.history.replace(pending_pruning={**plan, "widths": [8, 16]})
    enforcer = MaskEnforcer(lambda _: ())
    enforcer.start(model, 0)
    for step in range(1, 11):
        enforcer(model, model, step / 10)
    assert list(qpipe.speedup(model).report["widths"].values()) == [[32, 8], [32, 16], [4, 4]]


def create_residual_module():
    def forward(module, x):
        x = module.stem(x)
        for branch in module.branches:
            x = torch.relu(x + branch(x))
        return module.head(x)

    branches = nn.ModuleList(
        nn.Sequential(create_block(32, 32), create_block(32, 32, activation=nn.Identity)) for _ in range(3)
    )
    return Net(forward, stem=create_block(3, 32), branches=branches, head=nn.Conv2d(32, 4, 3))


@pytest.mark.usefixtures("profiled_paths")
def test_residual_blocks_are_removed_when_narrowing_is_not_enough():
    module = create_residual_module()
    model = capture_module(module)
    with pytest.raises(qpipe.QpipeError, match="cannot be met"):
        qpipe.prune(model, latency_ms=0.4, remove_blocks=False)

    masked_model = qpipe.prune(model, latency_ms=0.4)
    assert {"branches.0.0.0", "branches.0.1.0"} <= set(masked_model.report["layers_removed"])  # SLOW_LAYER's block
    assert measure_final_latency(masked_model) == masked_model.report["latency_ms"] <= 0.4
    assert list_operator_names(masked_model).count("relu") == 7 - 2 * masked_model.report["blocks_removed"]

    qpipe.save(masked_model, "masked")
    report = qpipe.speedup(qpipe.load("masked")).report
    assert (report["macs"][0], report["parameters"][0]) == (count_macs(model), count_parameters(model))
    assert count_parameters(restore_module(masked_model, module)) == report["parameters"][1]

    masked_model = qpipe.prune(model, latency_ms=6, exclude=["branches.0.0"])
    assert qpipe.speedup(masked_model).report["widths"]["branches.0.0.0"] == [32, 32]


@pytest.mark.usefixtures("profiled_paths")
def test_the_stem_is_merged_only_if_that_gives_the_lower_error():
    def prune_network(stem_activation, latency_ms=7, **settings):
        stem = (nn.Conv2d(3, 128, 2, 2), stem_activation, nn.Conv2d(128, 32, 2, 2))  # the last is SLOW_LAYER
        model = capture_module(
            create_chain(*stem, nn.ReLU(), create_block(32, 64), create_block(64, 64), nn.Conv2d(64, 4, 1))
        )
        return model, qpipe.prune(model, latency_ms=latency_ms, batches=iter([create_images(256)]), **settings)

    model, masked_model = prune_network(nn.Identity())
    report = masked_model.report
    assert (report["stem_merged"], report["layers_removed"]) == (1, ["body.0"])
    assert measure_final_latency(masked_model) == report["latency_ms"] <= 7
    assert compute_difference(model, masked_model, create_images()) < 0.01
    shrunk_model = qpipe.speedup(masked_model)
    assert report["parameters_kept"] == pytest.approx(count_parameters(shrunk_model) / count_parameters(model))
    assert shrunk_model.report["macs"][0] == count_macs(model)

    _, masked_model = prune_network(Net(lambda _, x: x.abs()))  # no linear layer can approximate this stem
    assert "stem_merged" not in masked_model.report
    for settings in ({"latency_ms": 100}, {"exclude": ["body.0"]}, {"merge_stem": False}, {"refit": False}):
        _, masked_model = prune_network(nn.Identity(), **settings)
        assert "stem_merged" not in masked_model.report


@pytest.mark.parametrize("has_outside_user", [False, True])
def test_a_stem_with_an_outside_user_is_not_merged(has_outside_user):
    def forward(module, x):
        features = module.first(x)
        return module.second(features), features if has_outside_user else x

    model = capture_module(Net(forward, first=create_block(3, 8, stride=2), second=create_block(8, 8, stride=2)))
    assert bool(find_stem(model, set(model.graph.nodes))) != has_outside_user
