"""The models that the benchmarks share."""

import timm
import torch
import torchvision
from torch import nn

from qpipe.ir.preprocessing import Preprocessing
from qpipe.ir.signature import OutputSpec

COVERAGE_MODEL_NAMES = [
    "resnet18",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "shufflenet_v2_x1_0",
    "densenet121",
    "squeezenet1_1",
    "regnet_y_400mf",
    "convnext_tiny",
    "vgg11_bn",
    "timm/ghostnet_100",
    "timm/repvgg_a0",
    "timm/vit_tiny_patch16_224",
    "timm/mobilevit_xxs",
    "yolov8n",
    "yolo11n",
    "yolox_nano",
    "yolo_nas_s",
    "landmarks",
]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class LandmarkDetector(nn.Module):
    """In the style of PIPNet (Jin et al., 2021): one head layer is called at three scales."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(*list(torchvision.models.resnet18().children())[:-2])
        self.downsample = nn.ModuleList(
            nn.Sequential(nn.Conv2d(512, 512, 3, 2, 1), nn.BatchNorm2d(512), nn.ReLU()) for _ in range(2)
        )
        self.score_head = nn.Conv2d(512, 68, 1)
        self.x_offset_head = nn.Conv2d(512, 68, 1)
        self.y_offset_head = nn.Conv2d(512, 68, 1)

    def forward(self, images):
        fine_features = self.backbone(images)
        middle_features = self.downsample[0](fine_features)
        coarse_features = self.downsample[1](middle_features)
        scores = [self.score_head(features) for features in (fine_features, middle_features, coarse_features)]
        return *scores, self.x_offset_head(fine_features), self.y_offset_head(fine_features)


class FirstOutput(nn.Module):
    """Returns only the first output of `model`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images)[0]


def build_model(name):
    """Return the module called `name` in eval mode, and the side of its square input in pixels."""
    torch.manual_seed(0)
    if name in ("yolov8n", "yolo11n"):
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel(f"{name}.yaml", verbose=False).eval(), 640
    if name == "yolox_nano":
        from yolox.config import YoloxConfig

        return YoloxConfig.get_named_config(name).get_model().eval(), 416
    if name == "yolo_nas_s":
        from modern_yolonas import yolo_nas_s

        return yolo_nas_s().eval(), 640
    if name == "landmarks":
        return LandmarkDetector().eval(), 256
    if name == "vit_b_16.google":
        from transformers import ViTForImageClassification

        return FirstOutput(ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")).eval(), 224
    if name.startswith("timm/"):
        # A name with a tag, such as resnet18.a1_in1k, asks for those weights.
        module = timm.create_model(name.removeprefix("timm/"), pretrained="." in name)
        return module.eval(), module.pretrained_cfg["input_size"][-1]
    return torchvision.models.get_model(name).eval(), 299 if name == "inception_v3" else 224


def get_yolox_signature_fields(classes):
    """Return the signature fields with which a captured YOLOX-nano is preprocessed for and scored."""
    preprocessing = Preprocessing(
        size=416, resize="letterbox_top_left", channels="bgr", mean=(0,) * 3, std=(1 / 255,) * 3
    )
    outputs = [OutputSpec(name="output", role="cxcywh_objectness_scores")]
    return {"task": "detection", "classes": classes, "preprocessing": preprocessing, "outputs": outputs}


@torch.no_grad()
def randomize_batch_norms(module, image_size):
    """Give an untrained module BatchNorms like a trained one's, with random scales and shifts and real statistics."""
    for name, parameter in module.named_parameters():
        # Zero-initialized heads and tiny layer scales would hide a wrong result.
        if parameter.abs().max() < 1e-3:
            parameter.normal_(0, 0.02 if parameter.dim() > 1 and "scale" not in name else 0.2)
    norms = [submodule for submodule in module.modules() if isinstance(submodule, _BATCH_NORMS)]
    for norm in norms:
        if norm.affine:
            norm.weight.uniform_(0.2, 0.6)
            norm.bias.normal_(0.2, 0.3)
        norm.momentum = 1.0  # so that one batch sets the statistics
        norm.training = True
    if norms:
        module(torch.randn(2, 3, image_size, image_size))
    for norm in norms:
        norm.momentum = 0.1
        norm.running_var.add_(0.1 * norm.running_var.mean() + 1e-3)  # two images can leave a variance near zero
    return module.eval()
