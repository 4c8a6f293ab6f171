"""The same labels give the same boxes in every detection format."""

import json
import shutil

import numpy as np

from qpipe.data.images import read_upright_size
from tests.data.fixtures import assert_boxes, create_parent, read_data, write_text
from tests.data.test_voc import format_annotation, format_object


def test_coco_and_voc_agree_with_yolo(shapes):
    samples = shapes.val[:24]
    categories = [{"id": 5 * index + 1, "name": name} for index, name in enumerate(shapes.classes)]
    for split in ("train", "val"):
        images = []
        annotations = []
        for index, sample in enumerate(samples):
            stem = f"{index:02}"
            shutil.copy(sample.path, create_parent(f"{split}/{stem}.jpg"))
            images.append({"id": stem, "file_name": f"{stem}.jpg"})
            boxes = sample.label.boxes * np.tile(read_upright_size(sample.path), 2)
            voc_objects = []
            for class_index, (x1, y1, x2, y2) in zip(sample.label.classes.tolist(), boxes.tolist(), strict=True):
                category = categories[class_index]
                annotations.append(
                    {"image_id": stem, "category_id": category["id"], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                )
                voc_objects.append(format_object(category["name"], (x1 + 1, y1 + 1, x2, y2)))
            write_text(f"{split}/{stem}.xml", format_annotation(*voc_objects))
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_text(f"{split}/_annotations.coco.JSON", json.dumps(document))

    for data_format in ("coco", "voc"):
        for actual, expected in zip(read_data(data_format).val, samples, strict=True):
            assert actual.label.classes.tolist() == expected.label.classes.tolist()
            assert_boxes(actual, expected.label.boxes)
