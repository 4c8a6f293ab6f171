"""The built-in detector, made to quantize well.

Neck and head use only convolutions, ReLU, nearest upsampling and concatenation, all of which have integer kernels.
Boxes and scores leave through separate layers and outputs, so they never share a scale.
"""

import math

import torch
from torch import Tensor, nn

from qpipe._utils.errors import QpipeError

STRIDES = (8, 16, 32)
_MAX_LOGIT = 60  # its exponential is far from overflowing
_EXPECTED_OBJECT_COUNT = 8  # in an image; too high a prior spends the first epochs on false positives


def _create_conv_block(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class _FusionBlock(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(_create_conv_block(2 * width, width, 1), _create_conv_block(width, width, 3))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([first, second], 1))


class PanNeck(nn.Module):
    """Path aggregation (Liu et al., 2018): mixes three feature maps top-down, then bottom-up."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(_create_conv_block(count, width, 1) for count in channels)
        self.top_down = nn.ModuleList(_FusionBlock(width) for _ in channels[1:])
        self.shrink = nn.ModuleList(_create_conv_block(width, width, 3, 2) for _ in channels[1:])
        self.bottom_up = nn.ModuleList(_FusionBlock(width) for _ in channels[1:])

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        maps = [lateral(feature) for lateral, feature in zip(self.lateral, features, strict=True)]
        for level in reversed(range(len(maps) - 1)):
            maps[level] = self.top_down[level](maps[level], nn.functional.interpolate(maps[level + 1], scale_factor=2))
        for level in range(len(maps) - 1):
            maps[level + 1] = self.bottom_up[level](maps[level + 1], self.shrink[level](maps[level]))
        return maps


class _HeadBranch(nn.ModuleList):
    """One prediction per anchor, from a small tower on each level."""

    def __init__(self, width: int, initial_bias: Tensor) -> None:
        super().__init__()
        for _ in STRIDES:
            predict = nn.Conv2d(width, len(initial_bias), 1)
            predict.bias = nn.Parameter(initial_bias.clone())
            self.append(nn.Sequential(_create_conv_block(width, width, 3), predict))

    def forward(self, maps: list[Tensor]) -> Tensor:
        # Channels last is the layout that integer kernels write, so the runtime drops these transposes.
        levels = [tower(level).permute(0, 2, 3, 1).flatten(1, 2) for tower, level in zip(self, maps, strict=True)]
        return torch.cat(levels, 1)


class Yolo(nn.Module):
    """A backbone, a PAN neck and an anchor-free decoupled head. The result's keys are the signature's roles."""

    anchors: Tensor
    distances: Tensor
    totals: Tensor

    def __init__(
        self, backbone: nn.Module, class_count: int, size: tuple[int, int], width: int, dynamic_size: bool = False
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.dynamic_size = dynamic_size
        self.levels, channels = _find_levels(backbone, size)
        self.neck = PanNeck(channels, width)
        # Enough bins for a box that fills the image, seen from the coarsest level.
        bin_count = max(8, math.ceil(max(size) / STRIDES[-1] / 2) + 3)
        anchors = _create_anchors([torch.empty(size[0] // stride, size[1] // stride) for stride in STRIDES])
        prior_probability = _EXPECTED_OBJECT_COUNT / class_count / len(anchors)
        self.classify = _HeadBranch(width, torch.full((class_count,), prior_probability).logit(1e-6).clamp_max(-2))
        # Small first boxes overlap small objects, which the assignment needs to get started.
        self.locate = _HeadBranch(width, (-0.5 * torch.arange(bin_count)).repeat(4))
        self.register_buffer("anchors", anchors, persistent=False)
        # Two matrices take the means of all four distributions. A softmax of such short rows is far slower to run.
        signed_bins = [sign * torch.arange(float(bin_count))[:, None] for sign in (-1, -1, 1, 1)]
        self.register_buffer("distances", torch.block_diag(*signed_bins), persistent=False)
        self.register_buffer("totals", torch.block_diag(*torch.ones(4, bin_count, 1)), persistent=False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.backbone(images)
        maps = self.neck([features[level] for level in self.levels])
        class_logits = self.classify(maps)
        sides = self.locate(maps)
        anchors = _create_anchors(maps) if self.dynamic_size else self.anchors
        centres = anchors[:, :2].repeat(1, 2)
        strides = anchors[:, 2:].repeat(1, 4)
        bin_weights = sides.clamp(-_MAX_LOGIT, _MAX_LOGIT).exp()
        return {
            "boxes": centres + (bin_weights @ self.distances) / (bin_weights @ self.totals) * strides,
            "scores": class_logits.sigmoid(),
            "class_logits": class_logits,
            "side_logits": sides.unflatten(2, (4, -1)),
            "anchors": anchors,
        }


@torch.no_grad()
def _find_levels(backbone: nn.Module, size: tuple[int, int]) -> tuple[list[int], list[int]]:
    """Return the indices and channel counts of the backbone's last feature maps at each stride."""
    features = backbone.eval()(torch.zeros(1, 3, *size))
    index_by_shape = {tuple(feature.shape[2:]): index for index, feature in enumerate(features)}
    expected_shapes = [(size[0] // stride, size[1] // stride) for stride in STRIDES]
    if any(shape not in index_by_shape for shape in expected_shapes):
        raise QpipeError(
            f"model.backbone must give maps at strides {STRIDES}; its maps measure {list(index_by_shape)}."
        )
    levels = [index_by_shape[shape] for shape in expected_shapes]
    return levels, [features[level].shape[1] for level in levels]


def _create_anchors(maps: list[Tensor]) -> Tensor:
    levels = []
    for stride, level in zip(STRIDES, maps, strict=True):
        rows, columns = (
            (torch.arange(n, dtype=torch.float32, device=level.device) + 0.5) * stride for n in level.shape[-2:]
        )
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        levels.append(torch.stack([x, y, torch.full_like(x, stride)], 2).flatten(0, 1))
    return torch.cat(levels)
