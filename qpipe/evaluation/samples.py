"""The images on which a file and its baseline differ most, with the predictions of both."""

import base64
import heapq
import io
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from qpipe.data.dataset import Sample
from qpipe.data.images import open_image
from qpipe.evaluation.predictors import Predictor
from qpipe.tasks.loading import create_loader
from qpipe.tasks.registry import get_task, map_outputs_by_role

_LONGER_SIDE_PIXELS = 320  # larger images show small objects better, and make the report larger


def draw_disagreements(
    samples: Sequence[Sample], predictors: Mapping[str, Predictor], records: Sequence[Sequence[Any]], count: int
) -> list[dict[str, Any]]:
    """Return the report's entry for each of the `count` samples with the largest disagreement.

    Args:
        samples: The validation images.
        predictors: One or two files by their title, in the order that the report shows them.
        records: The task's records of `samples`, for each of the files.
        count: The number of images to draw.
    """
    task = get_task(next(iter(predictors.values())).signature)
    disagreements = list(map(task.measure_disagreement, records[0], records[-1], strict=True))
    indices = heapq.nlargest(count, range(len(samples)), key=disagreements.__getitem__)
    return [_draw_sample(samples[index], predictors) for index in indices]


def _draw_sample(sample: Sample, predictors: Mapping[str, Predictor]) -> dict[str, Any]:
    image = open_image(sample.path, min_side=_LONGER_SIDE_PIXELS)
    ratio = _LONGER_SIDE_PIXELS / max(image.size)
    image = image.resize((max(1, round(image.width * ratio)), max(1, round(image.height * ratio))))
    sides = []
    for title, predictor in predictors.items():
        (batch,) = create_loader([sample], predictor.signature)
        outputs = map_outputs_by_role(predictor.signature, predictor.predict(batch.inputs))
        drawing = get_task(predictor.signature).draw_prediction(outputs, batch, image.size)
        overlay = _encode_image(drawing.overlay, "PNG") if drawing.overlay else None
        sides.append({"title": title, "caption": drawing.caption, "boxes": drawing.boxes, "overlay": overlay})
    return {"jpeg": _encode_image(image, "JPEG"), "width": image.width, "height": image.height, "sides": sides}


def _encode_image(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return base64.b64encode(buffer.getvalue()).decode()
