"""The base of the tasks that learn from each object's region."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qpipe.data import demo
from qpipe.data.geometry import Polygons, Region
from qpipe.data.labels import BoxLabel, RegionLabel
from qpipe.tasks.detection.extension import GeometryDetection


class RegionDetection(GeometryDetection):
    """An object that has only a box is trained on as that rectangle, and is ignored when regions are scored."""

    label_type = RegionLabel

    @classmethod
    def write_demo_dataset(cls, directory: Path) -> str:
        demo.write_polygon_dataset(directory)
        return "yolo"

    def list_geometries(self, label: RegionLabel) -> list[Region]:
        return [region or Polygons.from_box(box) for region, box in zip(label.regions, label.boxes, strict=True)]

    def find_label_problem(self, labels: Sequence[RegionLabel]) -> str | None:
        regions = [region for label in labels for region in label.regions]
        missing_count = regions.count(None)
        if 2 * missing_count <= len(regions):
            return None
        return (
            f"{missing_count} of the {len(regions)} validation objects have a box but no polygon or mask, so "
            f"{self.metrics[0].name} would ignore most objects. Give data whose objects have polygons."
        )


def ignore_missing_regions(label: BoxLabel) -> BoxLabel:
    """Return `label` with the objects that have no region marked as ignored."""
    if not isinstance(label, RegionLabel):
        return label
    return replace(label, difficult=label.difficult | np.array([region is None for region in label.regions], bool))
