"""The models and the checks that the export tests share."""

from pathlib import Path

import onnx
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional

import qpipe
from qpipe.hardware.runtimes import open_session, run_tensors
from qpipe.ir.equivalence import compute_relative_error
from tests.helpers import Net, create_block, create_chain, flatten_tensors, read_initializers

MODEL_PATH = Path("model.onnx")
RUNTIMES = ("onnxruntime", "openvino")


def export_and_open(model, runtime="onnxruntime", float_where_slower=False, **settings):
    qpipe.export(model, MODEL_PATH, float_where_slower=float_where_slower, **settings)
    return open_session(runtime, MODEL_PATH)


@torch.no_grad()
def measure_error(model, session, *inputs):
    return compute_relative_error(flatten_tensors(model(*inputs)), run_tensors(session, inputs))


def read_metadata(path=MODEL_PATH):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def read_weight_dtypes():
    """Return the dtype names of the initializers that are larger than any bias or scale."""
    return {array.dtype.name for array in read_initializers(MODEL_PATH) if array.size > 64}


def create_feature_pyramid():
    def forward(module, x):
        fine = functional.max_pool2d(module.stem(x), 3, 1, 1)
        left, right = module.down(fine).chunk(2, 1)
        coarse = functional.interpolate(left + module.inner(right), scale_factor=2)
        return module.head(module.fuse(torch.cat([fine, coarse], 1)))

    return Net(
        forward,
        stem=create_block(3, 16, activation=nn.ReLU6),
        down=create_block(16, 16, 3, 2),
        head=nn.Conv2d(16, 5, 1),
        inner=create_block(8, 8, activation=nn.SiLU),
        fuse=create_block(24, 16, activation=nn.LeakyReLU),
    )


def create_transformer():
    def forward(module, x):
        tokens = module.patches(x).flatten(2).transpose(1, 2)
        return module.head(module.block(tokens)[:, 0])

    return Net(forward, patches=nn.Conv2d(3, 32, 4, 4), block=Block(32, 4, qkv_bias=True), head=nn.Linear(32, 4))


def create_upsampler():
    return create_chain(
        create_block(3, 16), nn.ConvTranspose2d(16, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3)
    )
