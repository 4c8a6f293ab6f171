from itertools import count, pairwise

import pytest
import torch
from torch import nn

import qpipe
from qpipe.ir.layers import compute_weight_sparsity
from qpipe.pruning.tracker import RULES
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    count_parameters,
    create_block,
    create_chain,
    create_classifier,
    create_images,
)


def get_pruned_widths(masked_model):
    return {name: width for name, (_, width) in qpipe.speedup(masked_model).report["widths"].items()}


def create_sequential_module(*widths):
    blocks = [create_block(input_width, output_width) for input_width, output_width in pairwise((3, *widths))]
    return create_chain(*blocks, nn.Conv2d(widths[-1], 4, 1))


@pytest.mark.parametrize("importance", ["magnitude", "l1", "l2", "bn_scale", "taylor"])
def test_the_least_important_channels_are_removed(importance):
    module = create_sequential_module(16).requires_grad_(False)
    for parameter in module.body[0].parameters():
        parameter[::2] *= 1e-3
    masked_model = qpipe.prune(
        capture_module(module), 0.5, importance=importance, batches=[create_images() for _ in range(4)]
    )
    assert masked_model.history.masks["body.0.0.weight"] == {0: list(range(0, 16, 2))}
    assert compute_difference(module, qpipe.speedup(masked_model), create_images()) < 0.01


def test_fpgm_removes_the_filter_nearest_to_the_others():
    module = create_sequential_module(8)
    with torch.no_grad():
        weight = module.body[0][0].weight.add_(5)
        weight[3] = weight.mean(0)
    masked_model = qpipe.prune(capture_module(module), 1 / 8, importance="fpgm", align=1)
    assert masked_model.history.masks["body.0.0.weight"] == {0: [3]}


def test_a_global_ranking_narrows_the_layer_with_unimportant_channels():
    module = create_sequential_module(32, 32)
    with torch.no_grad():
        module.body[1][1].weight[:16] *= 1e-3
    masked_model = qpipe.prune(capture_module(module), 0.25, scope="global")
    assert list(get_pruned_widths(masked_model).values()) == [32, 16, 4]


@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("metric", ["macs", "parameters"])
def test_budgets_are_met_closely(metric, scope):
    masked_model = qpipe.prune(capture_module(create_sequential_module(64, 96, 128, 80)), scope=scope, **{metric: 0.5})
    cost_before, cost_after = qpipe.speedup(masked_model).report[metric]
    assert 0.42 < cost_after / cost_before <= 0.5


@pytest.mark.parametrize(("target", "expected_widths"), [("onnxruntime", [16, 64, 144]), ("tensorrt", [16, 64, 128])])
def test_widths_are_aligned_for_the_target(target, expected_widths):
    masked_model = qpipe.prune(capture_module(create_sequential_module(24, 100, 200)), 0.3, target=target)
    assert list(get_pruned_widths(masked_model).values())[:3] == expected_widths


def test_layers_are_selected_by_their_original_names():
    model = capture_module(nn.DataParallel(create_classifier()))
    widths = get_pruned_widths(qpipe.prune(model, 0.5, include=["down"]))
    assert (widths["stem.0"], widths["down.0"]) == (32, 32)

    masked_model = qpipe.prune(model, 0.5, exclude=["module.inner.2"])
    widths = get_pruned_widths(masked_model)
    assert (widths["stem.0"], widths["inner.0.0"]) == (32, 16)
    assert masked_model.report["kept_whole"]["stem.0"] == "'inner.2.0' is excluded"


def test_an_endless_iterator_that_reuses_its_tensor_is_read_up_to_the_sample_limit():
    batches = [create_images(128) for _ in range(4)]

    def generate_batches():
        reused_tensor = torch.empty_like(batches[0])
        for index in count():
            yield reused_tensor.copy_(batches[index])  # a fifth batch raises IndexError

    model = capture_module(create_sequential_module(16))
    expected_state = qpipe.prune(model, 0.5, batches=batches).state_dict()
    torch.testing.assert_close(qpipe.prune(model, 0.5, batches=generate_batches()).state_dict(), expected_state)


def test_one_tensor_is_one_batch():
    model = capture_module(create_sequential_module(16))
    batch = create_images()
    assert qpipe.prune(model, batches=batch).history.masks == qpipe.prune(model, batches=[batch]).history.masks


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_unstructured_sparsity_keeps_the_size(scope):
    model = capture_module(create_classifier())
    sparse_model = qpipe.prune(model, 0.7, pattern="unstructured", scope=scope)
    assert sparse_model.report["sparsity"] == pytest.approx(0.7, abs=0.002)
    assert count_parameters(sparse_model) == count_parameters(model)
    assert compute_weight_sparsity(model) == 0


def test_a_shrunk_model_quantizes_and_exports():
    shrunk_model = qpipe.speedup(qpipe.prune(capture_module(create_classifier())))
    int8_model = qpipe.quantize(shrunk_model, [create_images(16)])
    assert qpipe.export(int8_model, "model.onnx", float_where_slower=False)["output_error"] < 0.02


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["dwon.0"]}, "matches no layer. Did you mean 'down.0'"),
        ({"ratio": 1.0}, "less than 1"),
        ({"ratio": 0.3, "macs": 0.5}, "only one of"),
        ({"macs": 0.001}, "cannot be met"),
        ({"importance": "taylor"}, "needs data"),
        ({"schedule": "cubic"}, "schedule has not run"),
    ],
)
def test_invalid_settings_are_explained(settings, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        qpipe.speedup(qpipe.prune(capture_module(create_classifier()), **settings))


def mask_like_nni(module, *layer_names):
    """Zero the first half of the filters of each layer in `module`, and return the masks in NNI's format."""
    masks = {}
    for name in layer_names:
        weight = module.get_submodule(name).weight
        mask = torch.ones_like(weight).index_fill(0, torch.arange(len(weight) // 2), 0)
        masks[f"module.{name}"] = {"weight": mask, "bias": None}
        weight.data.mul_(mask)
    return masks


@pytest.mark.parametrize(
    "create_consumer",
    [
        lambda: create_block(16, 8, 1),
        lambda: create_block(16, 8, 3),  # its zero padding reduces a constant's contribution at the borders
        lambda: nn.Sequential(create_block(16, 16, groups=16, activation=nn.SiLU), nn.Flatten(), nn.Linear(16**3, 4)),
    ],
)
def test_constant_channels_after_an_unmasked_batch_norm_are_removed(create_consumer):
    module = create_chain(create_block(3, 16), create_consumer())
    model = capture_module(module)
    torch.save(mask_like_nni(module, "body.0.0"), "masks.pt")
    shrunk_model = qpipe.speedup(model, "masks.pt")
    assert shrunk_model.report["widths"]["body.0.0"] == [16, 8]
    assert compute_difference(module, shrunk_model, create_images()) < 1e-5
    assert compute_weight_sparsity(model) == 0


@pytest.mark.parametrize(("layer_names", "expected_width"), [(["left.0"], 16), (["left.0", "right.0"], 8)])
def test_summed_channels_are_removed_only_if_both_operands_are_masked(layer_names, expected_width):
    def forward(module, x):
        return module.head(module.left(x) + module.right(x))

    module = Net(forward, left=create_block(3, 16), right=create_block(3, 16), head=nn.Conv2d(16, 4, 1))
    model = capture_module(module)
    shrunk_model = qpipe.speedup(model, mask_like_nni(module, *layer_names))
    assert shrunk_model.report["widths"]["left.0"] == [16, expected_width]
    assert ("left.0" in shrunk_model.report["kept_whole"]) == (expected_width == 16)
    assert compute_difference(module, shrunk_model, create_images()) < 1e-5


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"stme.0": {"weight": torch.ones(1)}}, "Did you mean 'stem.0.weight'"),
        ({"head": {"bias": torch.ones(9)}}, r"shape \[3\]"),
    ],
)
def test_invalid_nni_masks_are_explained(masks, message):
    with pytest.raises(qpipe.QpipeError, match=message):
        qpipe.speedup(capture_module(create_classifier()), masks)


def test_speedup_detects_an_incorrect_rule(monkeypatch):
    monkeypatch.setitem(RULES, "softmax", lambda tracker, node: tracker.get_layout(node.args[0]))
    model = capture_module(create_chain(create_block(3, 32), nn.Softmax(1), nn.Conv2d(32, 4, 1, bias=False)))
    with pytest.raises(qpipe.QpipeError, match="does not compute what the masked one did"):
        qpipe.speedup(qpipe.prune(model))
