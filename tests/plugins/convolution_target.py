"""A target: an accelerator whose only integer kernel is the convolution."""

import qpipe
from qpipe.targets.onnxruntime import OnnxRuntimeTarget


@qpipe.register_target("convolution_only")
class ConvolutionTarget(OnnxRuntimeTarget):
    integer_layers = frozenset({"convolution"})
