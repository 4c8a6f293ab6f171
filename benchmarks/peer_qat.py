"""The peers' preparation for QAT. Each function takes a float module and a batch, and returns a module to train.

torch.ao and torchao are imported on use, so that one that fails to import is reported and the others still run.
"""

import contextlib
import io

import nncf
import torch

nncf.disable_logging()


def prepare_with_nncf(module, images):
    """Return `module` with NNCF's quantizers, calibrated on `images`."""
    with contextlib.redirect_stdout(io.StringIO()):  # hides its progress bars
        return nncf.quantize(module, nncf.Dataset([images]), subset_size=1, fast_bias_correction=True).train()


def prepare_with_torch_ao(module, images):
    """Return `module` prepared by torch.ao's FX graph mode, with its default x86 configuration."""
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(module.train(), get_default_qat_qconfig_mapping("x86"), (images,))


def prepare_with_torchao(module, images):
    """Return `module` prepared by torchao's PT2E flow, with its default x86 configuration."""
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer

    config = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(is_qat=True)
    quantizer = x86_inductor_quantizer.X86InductorQuantizer().set_global(config)
    exported_module = torch.export.export(module.train(), (images,)).module()
    return prepare_qat_pt2e(exported_module, quantizer)


PREPARE_FUNCTIONS = {"NNCF": prepare_with_nncf, "torch.ao": prepare_with_torch_ao, "torchao": prepare_with_torchao}
