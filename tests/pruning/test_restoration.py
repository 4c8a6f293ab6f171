import copy
import pickle

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock
from torchvision.models.shufflenetv2 import InvertedResidual
from torchvision.ops import FrozenBatchNorm2d

import qpipe
from qpipe.pruning.blocks import find_residual_blocks, remove_blocks
from qpipe.pruning.groups import ChannelGraph
from qpipe.pruning.restoration import restore_module
from qpipe.pruning.selection import Ranking
from qpipe.pruning.stem import find_stem, merge_stem
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    count_parameters,
    create_block,
    create_images,
    flatten_tensors,
)


def create_network(*layers, width=32):
    """Return a picklable network with `layers` between a stem and a head of `width` channels."""
    network = nn.Sequential(create_block(3, width), *layers, nn.Conv2d(width, 4, 1))
    Net(None, network=network)  # randomizes the normalization layers
    return network


def prune_module(module, ratio=0.5, **settings):
    return qpipe.speedup(qpipe.prune(capture_module(module), ratio, **settings))


def train_one_step(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    sum(output.square().mean() for output in flatten_tensors(module.train()(create_images()))).backward()
    optimizer.step()
    return module.eval()


def restore_and_verify(model, module):
    """Restore, and check what every restored module promises."""
    state_before = copy.deepcopy(module.state_dict())
    restored = restore_module(model, module)
    torch.testing.assert_close(module.state_dict(), state_before, rtol=0, atol=0)
    assert type(restored) is type(module)
    serialized = pickle.dumps(restored)
    assert b"qpipe." not in serialized
    assert compute_difference(model, pickle.loads(serialized), create_images(3)) < 1e-4
    assert compute_difference(restored, train_one_step(copy.deepcopy(restored)), create_images()) > 0
    return restored


def test_layers_are_narrower_and_hold_the_trained_weights_of_a_saved_model():
    module = create_network(
        create_block(32, 32, groups=32),
        nn.ConvTranspose2d(32, 64, 2, 2, groups=2),
        nn.GroupNorm(8, 64),
        nn.PReLU(64),
        nn.InstanceNorm2d(64),
        create_block(64, 32),
    )
    module.extend([nn.Flatten(), nn.Linear(4 * 32 * 32, 32), nn.ReLU(), nn.Linear(32, 2)]).eval()
    qpipe.save(train_one_step(prune_module(module)), "model")
    model = qpipe.load("model")
    restored = restore_and_verify(model, module)
    assert count_parameters(restored) == count_parameters(model)
    depthwise = restored[1][0]
    assert (depthwise.in_channels, depthwise.out_channels, depthwise.groups) == (16, 16, 16)
    assert restored[1][1].num_features == 16
    assert (restored[2].in_channels, restored[2].out_channels, restored[2].groups) == (16, 32, 2)
    assert (restored[3].num_groups, restored[3].num_channels) == (4, 32)
    assert (restored[4].num_parameters, restored[5].num_features) == (32, 32)
    assert (restored[-1].in_features, restored[-1].out_features) == (16, 2)


def test_modes_frozen_parameters_and_the_random_state_are_preserved():
    module = create_network(create_block(32, 32), nn.Dropout()).train()
    module[0].eval().requires_grad_(False)
    masked_model = qpipe.prune(capture_module(module), 0.5)
    random_state = torch.get_rng_state()
    restored = restore_module(masked_model, nn.DataParallel(module))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert restored[0][0].out_channels == 16
    assert [each.training for each in restored.modules()] == [each.training for each in module.modules()]
    assert [each.requires_grad for each in restored.parameters()] == [p.requires_grad for p in module.parameters()]
    restored[-1].bias.data += 1
    assert compute_difference(masked_model, restored.eval(), create_images()) > 0.1  # they share no storage


def test_shared_layers_and_tied_weights_stay_shared():
    shared_layer = nn.Conv2d(32, 32, 1)
    tied_layer = nn.Conv2d(32, 32, 1)
    tied_layer.weight = shared_layer.weight
    module = create_network(shared_layer, nn.ReLU(), shared_layer, nn.ReLU(), tied_layer)
    restored = restore_and_verify(train_one_step(prune_module(module)), module)
    assert restored[1] is restored[3]
    assert restored[5].weight is restored[1].weight
    assert (restored[1].in_channels, restored[5].out_channels) == (16, 16)


class TokenMixer(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer = mixer

    def forward(self, x):
        return self.mixer(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def test_the_head_count_changes_and_an_equal_head_width_does_not():
    module = create_network(TokenMixer(Block(64, num_heads=8)), width=64)
    attention = restore_and_verify(prune_module(module), module)[1].mixer.attn
    assert (attention.num_heads, attention.head_dim, attention.qkv.out_features) == (4, 8, 96)


class SlicedBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_channels = 32
        self.sections = (8, 24)
        self.keep = 20
        self.seed = 32  # equals a width by coincidence
        self.left = create_block(8, 16)
        self.right = create_block(24, 16)
        self.output = create_block(20, 32)

    def forward(self, x):
        left, right = x.split(self.sections, 1)
        return self.output(torch.cat([self.left(left), self.right(right)], 1)[:, : self.keep])


def test_sizes_in_attributes_follow_the_channels():
    module = create_network(SlicedBranches())
    branches = restore_and_verify(prune_module(module, align=1), module)[1]
    assert (branches.in_channels, branches.sections, branches.keep, branches.seed) == (16, (4, 12), 10, 32)


class HalfResidual(nn.Module):
    def __init__(self, uses_chunk=True):
        super().__init__()
        self.uses_chunk = uses_chunk
        self.half_width = 16
        self.expand = create_block(32, 32, 1)
        self.branch = create_block(16, 16)
        self.merge = create_block(48, 32, 1)

    def forward(self, x):
        x = self.expand(x)
        first, second = x.chunk(2, 1) if self.uses_chunk else x.split([self.half_width] * 2, 1)
        return self.merge(torch.cat([first, second, second + self.branch(second)], 1))


def test_equal_chunks_need_no_extra_channels():
    module = create_network(HalfResidual())
    model = prune_module(module)
    restored = restore_and_verify(model, module)
    assert count_parameters(restored) == count_parameters(model)
    assert restored[1].half_width == 8


@pytest.mark.parametrize("uses_chunk", [True, False])
def test_unequal_parts_are_padded_with_channels_that_can_learn(uses_chunk):
    module = create_network(HalfResidual(uses_chunk))
    model = train_one_step(prune_module(module, exclude=["1.branch"]))
    assert len(model.state_dict()["1.expand.0.weight"]) == 8 + 16
    restored = restore_and_verify(model, module)
    assert (restored[1].expand[0].out_channels, restored[1].merge[0].out_channels) == (32, 16)
    assert restored[1].merge[0].weight.any(0).sum() == 40
    assert train_one_step(restored)[1].merge[0].weight.any(0).sum() > 40


def test_chunks_after_channel_shuffles_stay_equal():
    module = create_network(InvertedResidual(32, 32, 1), InvertedResidual(32, 32, 1))
    model = prune_module(module, 0.4, scope="global", align=1)
    assert (
        count_parameters(model) <= count_parameters(restore_and_verify(model, module)) < 0.8 * count_parameters(module)
    )


class AuxiliaryClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = create_block(3, 32)
        self.right = create_block(3, 32)
        self.head = nn.Conv2d(64, 4, 1)
        self.auxiliary_head = nn.Sequential(create_block(64, 64, groups=64), nn.Conv2d(64, 4, 1))
        self.unused = nn.Linear(64, 4)

    def forward(self, x):
        features = torch.cat([self.left(x), self.right(x)], 1)
        if self.training:
            return self.head(features), self.auxiliary_head(functional.dropout(features, training=self.training))
        return self.head(features)


def test_a_training_only_head_loses_the_same_channels_after_two_rounds():
    module = AuxiliaryClassifier().eval()
    model = qpipe.speedup(qpipe.prune(prune_module(module), 0.5))
    restored = restore_and_verify(model, module)
    kept_indices = model.history.kept_channels["head.weight"][1]
    assert len(kept_indices) == 16
    assert torch.equal(restored.head.weight, module.head.weight[:, kept_indices])
    assert torch.equal(restored.auxiliary_head[1].weight, module.auxiliary_head[1].weight[:, kept_indices])
    assert restored.unused.in_features == 64


class TwoHeadClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = create_block(3, 32)
        self.class_head = nn.Linear(32, 4)
        self.embedding_head = nn.Linear(32, 8)

    def forward(self, x):
        features = self.backbone(x).mean((2, 3))
        return self.class_head(features), self.embedding_head(features)


def test_an_output_that_the_graph_dropped_is_still_returned():
    module = TwoHeadClassifier().eval()
    model = qpipe.speedup(qpipe.prune(qpipe.describe(capture_module(module), outputs=["logits"]), 0.5))
    restored = restore_module(model, module)
    assert restored.embedding_head.in_features == 16
    assert compute_difference(model, lambda x: restored(x)[0], create_images()) < 1e-5


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return x * self.scale[:, None, None]


def test_folded_constants_return_to_their_sources():
    frozen_norm = FrozenBatchNorm2d(32)
    frozen_norm.running_mean.normal_()
    frozen_norm.running_var.uniform_(0.5, 2)
    module = create_network(LayerScale(), frozen_norm)
    restored = restore_and_verify(train_one_step(prune_module(module)), module)
    assert restored[1].scale.shape == restored[2].running_var.shape == (16,)


def test_a_computed_weight_is_refused_by_name():
    module = create_network(nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 32, 1)))
    with pytest.raises(qpipe.QpipeError, match=r"'1.*cannot be restored.*computes a weight from.*original0"):
        restore_module(train_one_step(prune_module(module)), module)


def test_a_bias_from_nni_masks_is_added_and_a_bias_map_is_refused():
    masks = {"0.0": {"weight": torch.ones(32, 3, 3, 3).index_fill(0, torch.arange(16), 0)}}
    module = create_network(create_block(32, 32, kernel=1))
    assert restore_and_verify(qpipe.speedup(capture_module(module), masks), module)[1][0].bias is not None
    module = create_network(create_block(32, 32, kernel=3))
    with pytest.raises(qpipe.QpipeError, match=r"'1.0' cannot be restored.*Add the BatchNorm"):
        restore_module(qpipe.speedup(capture_module(module), masks), module)


class FixedWidthGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = create_block(32, 48)
        self.project = create_block(48, 32)

    def forward(self, x):
        x = self.expand(x)
        return self.project(x * x.mean((2, 3)).view(-1, 48, 1, 1))


def test_a_hard_coded_width_is_named_with_a_remedy_that_works():
    module = create_network(FixedWidthGate(), FixedWidthGate())
    message = r"'1' \(FixedWidthGate\).*hard-codes a width.*exclude=\['1.expand.0', '2.expand.0'\]"
    with pytest.raises(qpipe.QpipeError, match=message):
        restore_module(prune_module(module), module)
    restored = restore_and_verify(prune_module(module, exclude=["1.expand.0", "2.expand.0"]), module)
    assert restored[1].project[0].out_channels == 16


class ResidualStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(create_block(32, 16), create_block(16, 32)) for _ in range(2))

    def forward(self, x):
        for branch in self.branches:
            x = x + branch(x)
        return x


def test_removed_blocks_and_a_merged_stem_are_replayed():
    stem = [create_block(32, 32, stride=2), create_block(32, 32, stride=2)]
    module = create_network(*stem, BasicBlock(32, 32), ResidualStack(), BasicBlock(32, 32))
    model = capture_module(module)
    merge_stem(model, find_stem(model, set(model.graph.nodes)), [create_images(32)])
    channel_graph = ChannelGraph(model)
    rankings = [Ranking(group, group.units, 1) for group in channel_graph.find_groups()]
    blocks = find_residual_blocks(channel_graph, rankings, set(model.graph.nodes))
    remove_blocks(model, [blocks[0], blocks[1], blocks[3]])
    model = qpipe.speedup(qpipe.prune(model, 0.5))
    restored = restore_and_verify(model, module)
    assert count_parameters(restored) == count_parameters(model)
    assert isinstance(restored[3], nn.Identity)
    assert (restored[2][0].in_channels, restored[2][0].kernel_size, restored[2][0].stride) == (3, (4, 4), (4, 4))


def test_replaced_activations_are_replayed_where_one_instance_is_shared():
    activation = nn.SiLU()
    module = create_network(
        create_block(32, 32, activation=lambda: activation), create_block(32, 32, activation=lambda: activation)
    )
    restored = restore_and_verify(qpipe.rewrite(capture_module(module), exclude=["2"]), module)
    assert [type(restored[index][2]) for index in (1, 2)] == [nn.ReLU, nn.SiLU]


class FunctionalActivation(nn.Conv2d):
    def forward(self, x):
        return functional.silu(super().forward(x))


class ParallelBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Conv2d(32, 32, 3, padding=1)
        self.pointwise = nn.Conv2d(32, 32, 1)

    def forward(self, x):
        return self.dense(x) + self.pointwise(x)


@pytest.mark.parametrize(
    ("create_layer", "message", "remedy"),
    [
        (lambda: FunctionalActivation(32, 32, 1), r"'1' cannot be restored.*exclude=\['1'\]", {"exclude": ["1"]}),
        (ParallelBranches, "'1.dense' cannot be restored.*merge_branches=False", {"merge_branches": False}),
    ],
)
def test_a_rewrite_that_the_module_cannot_express_is_refused_with_a_remedy(create_layer, message, remedy):
    module = create_network(create_layer())
    model = capture_module(module)
    with pytest.raises(qpipe.QpipeError, match=message):
        restore_module(qpipe.rewrite(model), module)
    restore_and_verify(qpipe.rewrite(model, **remedy), module)


def test_wrong_arguments_are_explained():
    module = create_network()
    model = prune_module(module)
    other_activation = copy.deepcopy(module)
    other_activation[0][2] = nn.Tanh()
    for arguments, message in [
        ((module, model), "the model and then the module"),
        ((module, module), "takes a captured model"),
        ((qpipe.quantize(model, [create_images()], max_damage=None), module), "quantized. Pass the model that"),
        ((model, nn.Linear(3, 3)), "has no parameter '0.0.weight'"),
        ((model, other_activation), r"'0.2' \(Tanh\) cannot be restored"),
    ]:
        with pytest.raises(qpipe.QpipeError, match=message):
            restore_module(*arguments)
