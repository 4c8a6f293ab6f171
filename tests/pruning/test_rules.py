import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional

import qpipe
from qpipe.pruning.restoration import restore_module
from tests.helpers import (
    Net,
    capture_module,
    compute_difference,
    count_parameters,
    create_block,
    create_chain,
    create_images,
)

WIDTH = 16


def create_piece(**options):
    return create_block(WIDTH, WIDTH, **options)


def apply_explicit_attention(module, x):
    tokens = x.flatten(2).transpose(1, 2)
    projections = (module.query, module.key, module.value)
    query, key, value = (layer(tokens).view(x.shape[0], -1, 4, 4).transpose(1, 2) for layer in projections)
    logits = query @ key.transpose(-1, -2) / 2 + module.bias[:, module.offsets]
    attended = (logits.softmax(-1) @ value).transpose(1, 2).flatten(2)
    return module.output(attended).transpose(1, 2).reshape(x.shape)


def apply_to_second_chunk(module, x):
    first, second = x.chunk(2, 1)
    return torch.cat([module.branch(second), first], 1)


def multiply_uneven_parts(module, x):
    narrow_part, wide_part = x.split([4, 12], 1)
    return module.narrow(narrow_part) * module.wide(wide_part)


def apply_squeeze_and_excitation(module, x):
    gate = module.expand(module.reduce(x.mean((2, 3))).relu()).sigmoid()
    return x * gate.view(-1, WIDTH, 1, 1)


def apply_perceptron(module, x):
    return module.reduce(functional.gelu(module.expand(x.permute(0, 2, 3, 1)))).movedim(3, 1)


def apply_to_tokens(module, x):
    return module.encoder(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)


def shuffle_channels(_, x):
    return x.view(x.shape[0], 2, WIDTH // 2, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


# Each factory gives a module with WIDTH input and output channels.
PRUNABLE_MODULES = {
    "residual": lambda: Net(lambda module, x: x + module.branch(x), branch=create_piece()),
    "sigmoid": lambda: create_piece(activation=nn.Sigmoid),
    "concat": lambda: Net(
        lambda module, x: module.merge(torch.cat([x, module.branch(x)], 1)),
        branch=create_block(16, 8),
        merge=create_block(24, 16),
    ),
    "concat with itself": lambda: Net(lambda module, x: module.merge(torch.cat([x, x], 1)), merge=create_block(32, 16)),
    "spatial concat": lambda: Net(
        lambda module, x: functional.avg_pool2d(torch.cat([x, module.branch(x)], 2), (2, 1)), branch=create_piece()
    ),
    "chunk": lambda: Net(apply_to_second_chunk, branch=create_block(8, 8)),
    "uneven split": lambda: Net(multiply_uneven_parts, narrow=create_block(4, 16), wide=create_block(12, 16)),
    "slices": lambda: Net(
        lambda module, x: torch.cat([x[:, -6:], module.branch(x[:, 2:12])], 1), branch=create_block(10, 10)
    ),
    "depthwise": lambda: create_piece(groups=16),
    "depth multiplier": lambda: create_chain(create_block(16, 32, groups=16), create_block(32, 16)),
    "two groups": lambda: create_piece(groups=2),
    "four groups": lambda: create_piece(groups=4),
    "transposed": lambda: create_chain(nn.ConvTranspose2d(16, 16, 2, 2), nn.MaxPool2d(2)),
    "grouped transposed": lambda: create_chain(
        nn.ConvTranspose2d(16, 32, 1, groups=2), nn.ConvTranspose2d(32, 16, 1, groups=8)
    ),
    "squeeze and excitation": lambda: Net(
        apply_squeeze_and_excitation, reduce=nn.Linear(16, 8), expand=nn.Linear(8, 16)
    ),
    "one-channel gate": lambda: Net(
        lambda module, x: x * module.gate(x).sigmoid(), gate=nn.Conv2d(16, 1, 3, padding=1)
    ),
    "layer scale": lambda: Net(lambda module, x: x * module.scale[:, None, None], scale=nn.Parameter(torch.randn(16))),
    "prelu": lambda: create_chain(nn.PReLU(16)),
    "shuffle": lambda: Net(shuffle_channels),
    "shuffle operator": lambda: create_chain(nn.ChannelShuffle(4)),
    "pixel shuffle": lambda: create_chain(
        create_block(16, 64), nn.PixelShuffle(2), nn.PixelUnshuffle(2), create_block(64, 16)
    ),
    "group norm": lambda: create_chain(nn.GroupNorm(4, 16)),
    "instance norm": lambda: create_chain(nn.InstanceNorm2d(16, affine=True)),
    "shared": lambda: Net(
        lambda module, x: module.shared(module.middle(module.shared(x))), shared=create_piece(), middle=create_piece()
    ),
    "stack": lambda: Net(lambda module, x: torch.stack([x, module.branch(x)], 1).sum(1), branch=create_piece()),
    "perceptron": lambda: Net(apply_perceptron, expand=nn.Linear(16, 32), reduce=nn.Linear(32, 16)),
    "explicit attention": lambda: Net(
        apply_explicit_attention,
        bias=nn.Parameter(torch.randn(4, 9)),
        offsets=torch.randint(9, (64, 64)),
        **{name: nn.Linear(16, 16) for name in ("query", "key", "value", "output")},
    ),
}
# These pin their input channels.
PINNING_MODULES = {
    "transformer": lambda: Net(apply_to_tokens, encoder=Block(16, 4)),
    "channel softmax": lambda: create_chain(nn.Softmax(1)),
    "channel mean": lambda: Net(lambda _, x: x - x.mean(1, keepdim=True)),
    "einsum": lambda: Net(
        lambda module, x: torch.einsum("bchw,cd->bdhw", x, module.weight), weight=nn.Parameter(torch.randn(16, 16))
    ),
    "strided slice": lambda: Net(lambda _, x: torch.cat([x[:, ::2], x[:, 1::2]], 1)),
}
ALL_MODULES = PRUNABLE_MODULES | PINNING_MODULES
HARD_CODING_MODULES = {"explicit attention", "shuffle", "slices", "squeeze and excitation", "uneven split"}


def wrap_in_classifier(inner_module):
    return create_chain(
        create_block(3, WIDTH), inner_module, create_block(WIDTH, 8), nn.Flatten(), nn.Linear(8 * 8 * 8, 4)
    )


def prune_and_verify(module, ratio=0.5, **settings):
    model = capture_module(module, 8)
    masked_model = qpipe.prune(model, ratio, align=1, **settings)
    shrunk_model = qpipe.speedup(masked_model)
    assert compute_difference(masked_model, shrunk_model, create_images(5, 8)) < 1e-4
    assert count_parameters(shrunk_model) / count_parameters(model) == pytest.approx(
        masked_model.report["parameters_kept"]
    )
    return shrunk_model


@pytest.mark.parametrize("name", PRUNABLE_MODULES)
def test_every_layer_shrinks_and_is_restored_unless_a_width_is_hard_coded(name):
    module = wrap_in_classifier(PRUNABLE_MODULES[name]())
    shrunk_model = prune_and_verify(module)
    widths = shrunk_model.report["widths"]
    assert [layer_name for layer_name, (before, after) in widths.items() if after == before > 1] == ["body.4"]
    assert "output" in shrunk_model.report["kept_whole"]["body.4"]
    if name in HARD_CODING_MODULES:
        with pytest.raises(qpipe.QpipeError, match=r"'body.1' \(Net\) cannot be restored.*exclude=\['body"):
            restore_module(shrunk_model, module)
    else:
        assert count_parameters(restore_module(shrunk_model, module)) == count_parameters(shrunk_model)


@pytest.mark.parametrize(
    ("name", "expected_reason"),
    [
        ("transformer", "statistics over all channels"),
        ("channel softmax", "mixes channels"),
        ("channel mean", "mixes channels"),
        ("einsum", "no rule"),
        ("strided slice", "no rule"),
    ],
)
def test_a_pinned_layer_is_reported_with_the_reason(name, expected_reason):
    report = prune_and_verify(wrap_in_classifier(PINNING_MODULES[name]())).report
    assert report["widths"]["body.0.0"] == [16, 16]
    assert expected_reason in report["kept_whole"]["body.0.0"]


def test_attention_loses_whole_heads():
    widths = prune_and_verify(wrap_in_classifier(PINNING_MODULES["transformer"]())).report["widths"]
    assert widths["body.1.encoder.attn.qkv"] == [48, 24]
    assert widths["body.1.encoder.mlp.fc1"] == [64, 32]


@given(
    st.lists(st.sampled_from(sorted(ALL_MODULES)), min_size=2, max_size=5),
    st.floats(0.1, 0.9),
    st.sampled_from(["layer", "global"]),
)
def test_masked_shrunk_and_restored_are_equivalent_for_any_composition(names, ratio, scope):
    torch.manual_seed(len(names))
    first_module, *other_modules = (ALL_MODULES[name]() for name in names)
    # In parallel as well as in sequence, so that the modules constrain each other's inputs and outputs.
    composition = Net(
        lambda module, x: module.left(x) + module.right(x), left=first_module, right=nn.Sequential(*other_modules)
    )
    module = wrap_in_classifier(composition)
    shrunk_model = prune_and_verify(module, ratio, scope=scope)
    if HARD_CODING_MODULES.isdisjoint(names):
        assert compute_difference(shrunk_model, restore_module(shrunk_model, module), create_images(5, 8)) < 1e-4


def test_several_inputs_and_a_head_that_is_called_three_times():
    def forward(module, x, extra_input):
        fine = module.stem(x)
        coarse = module.down(torch.cat([fine, extra_input], 1))
        return module.head(fine), module.head(coarse), module.head(module.tied(coarse)), module.skip(x) + x

    module = Net(
        forward,
        stem=create_block(3, 32),
        down=create_block(35, 32, 3, 2),
        tied=create_block(32, 32, 3, 2),
        head=nn.Conv2d(32, 5, 1),
        skip=create_block(3, 3),
    )
    masked_model = qpipe.prune(qpipe.capture(module, (create_images(), create_images())), 0.5)
    shrunk_model = qpipe.speedup(masked_model)
    assert compute_difference(masked_model, shrunk_model, create_images(3), create_images(3)) < 1e-5
    assert [width for _, width in shrunk_model.report["widths"].values()] == [16, 16, 5, 16, 3]
    assert (
        compute_difference(masked_model, restore_module(shrunk_model, module), create_images(3), create_images(3))
        < 1e-5
    )
