"""Fine-tunes YOLOX-nano on BCCD with its own loss, as its user would before compressing it.

python -m benchmarks.tuned_yolox DATA tuned.safetensors
"""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.ops import box_convert
from yolox.config import YoloxNano

import qpipe
from benchmarks import zoo
from benchmarks.command_line import create_parser
from qpipe.data.reading import read_dataset
from qpipe.data.settings import Augmentation, DataSettings
from qpipe.sources.custom.yolox import build_model
from qpipe.tasks.loading import create_loader

IMAGE_SIDE = 416
BATCH_SIZE = 8
PEAK_LEARNING_RATE = 2e-3
MOSAIC_PROBABILITY = 0.5
MOSAIC_EPOCH_FRACTION = 0.8  # the last epochs have no mosaic, as in Ge et al., "YOLOX", 2021


def load_pretrained_module(weights_path, class_count):
    """Return YOLOX-nano with the weights in `weights_path`, and new classification layers for `class_count` classes."""
    module = build_model(YoloxNano(), num_classes=class_count).to(memory_format=torch.channels_last)
    weights = {name: tensor for name, tensor in load_file(weights_path).items() if "cls_preds" not in name}
    module.load_state_dict(weights, strict=False)
    return module.eval()


@torch.no_grad()
def unfold_batch_norms(module, images):
    """Give each BatchNorm the statistics of its input on `images`, without changing its result in eval mode.

    The pretrained BatchNorms are folded into their convolutions, so train mode would change what they compute.
    """

    def unfold_batch_norm(batch_norm, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        gain = batch_norm.weight / (batch_norm.running_var + batch_norm.eps).sqrt()
        batch_norm.bias += gain * (mean - batch_norm.running_mean)
        batch_norm.weight.copy_(gain * (variance + batch_norm.eps).sqrt())
        batch_norm.running_mean = mean
        batch_norm.running_var = variance

    batch_norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    hooks = [batch_norm.register_forward_pre_hook(unfold_batch_norm) for batch_norm in batch_norms]
    module.eval()(images)
    for hook in hooks:
        hook.remove()


def convert_targets(targets):
    """Return qpipe's detection `targets` as YOLOX's rows of class, cx, cy, w and h. Padding rows are all zero."""
    class_indices = targets["labels"][..., None].clamp_min(0)
    return torch.cat([class_indices, box_convert(targets["boxes"], "xyxy", "cxcywh")], dim=2)


def train_module(module, loader, epochs):
    """Train `module` in place on the batches of `loader`, with AdamW and a one-cycle schedule."""
    module.train()
    optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, epochs * len(loader), pct_start=0.1)
    for epoch in range(epochs):
        uses_mosaic = epoch < MOSAIC_EPOCH_FRACTION * epochs
        loader.augmentation = Augmentation(mosaic=MOSAIC_PROBABILITY if uses_mosaic else 0)
        for batch in loader:
            loss = module(batch.inputs[0], convert_targets(batch.targets))["total_loss"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}", flush=True)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("data", type=Path, help="the directory of bccd/ and yolox_nano.safetensors")
    parser.add_argument("weights", type=Path, help="the file to write")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    torch.manual_seed(0)
    dataset = read_dataset(DataSettings(format="voc", root=options.data / "bccd"))
    module = load_pretrained_module(options.data / "yolox_nano.safetensors", len(dataset.classes))

    # The captured model is only needed for its signature, which tells the loader how to preprocess.
    captured_model = qpipe.capture(module, torch.rand(1, 3, IMAGE_SIDE, IMAGE_SIDE))
    signature = captured_model.signature.replace(**zoo.get_yolox_signature_fields(dataset.classes))
    loader = create_loader(dataset.train, signature, BATCH_SIZE, Augmentation())
    unfold_batch_norms(module, next(iter(loader)).inputs[0])
    train_module(module, loader, options.epochs)
    save_file({name: tensor.contiguous() for name, tensor in module.state_dict().items()}, options.weights)


if __name__ == "__main__":
    main()
