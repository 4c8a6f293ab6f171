"""Builds the built-in detector for a dataset."""

from qpipe._utils.errors import QpipeError
from qpipe.data.dataset import Dataset
from qpipe.ir.model import Model
from qpipe.ir.preprocessing import Preprocessing
from qpipe.sources.description import describe
from qpipe.sources.source import ImageSize
from qpipe.sources.timm_models import capture_with_weights, create_timm_model, limit_side_to_images
from qpipe.sources.yolo import YoloSource
from qpipe.sources.yolo.network import STRIDES, Yolo
from qpipe.tasks.registry import get_task_class, has_labels_for

_DEFAULT_SIDE = 320  # a larger input finds smaller objects, and training time grows with its square


def load_detector(source: YoloSource, dataset: Dataset, image_size: ImageSize) -> Model:
    """Return the detector with one score for each of the dataset's classes."""
    if not has_labels_for(get_task_class(source.task), dataset):
        raise QpipeError("model=yolo needs detection data: data=coco, data=yolo or data=voc. Or choose another model.")
    backbone = create_timm_model(source.backbone, "backbone", source.uses_hub_weights, features_only=True)
    size = image_size or limit_side_to_images(_DEFAULT_SIDE, dataset)
    normalization = {name: value for name, value in backbone.pretrained_cfg.items() if name in ("mean", "std")}
    preprocessing = Preprocessing.parse({"size": size, "resize": "letterbox", **normalization})
    if any(side % STRIDES[-1] for side in preprocessing.size):
        raise QpipeError(f"data.image_size must be a multiple of {STRIDES[-1]} for model=yolo, not {size}.")

    module = Yolo(backbone, len(dataset.classes), preprocessing.size, source.width, source.dynamic_size)
    model = capture_with_weights(module, source, preprocessing)
    model = describe(model, outputs=[output.name for output in model.signature.outputs], classes=dataset.classes)
    new_layers = ("neck", "classify", "locate") if source.uses_hub_weights else ()
    model.history = model.history.replace(trained=bool(source.weights), new_layers=new_layers)
    return model
