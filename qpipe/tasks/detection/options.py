"""What `ModelSignature.task_options` may hold for detection and for the tasks that extend it."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from qpipe._utils.settings import Settings


class DetectionOptions(Settings):
    """What the outputs' shapes leave open, and how outputs are scored. The defaults follow COCO's evaluation."""

    keypoint_shape: tuple[PositiveInt, Literal[2, 3]] | None = Field(
        default=None, description="A pose model's number of keypoints, and the number of values for each."
    )
    iou_threshold: float = Field(default=0.65, gt=0, le=1, description="The IoU threshold of NMS during scoring.")
    multi_label: bool = Field(
        default=False, description="Whether NMS gets every class of each box, and not only its best class."
    )
    protocol: Literal["coco", "yolo"] = Field(
        default="coco", description="Whose conventions masks, keypoints and oriented boxes are scored by."
    )


# With these `task_options`, scores agree with the validators of the YOLO family.
YOLO_SCORING_OPTIONS: dict[str, Any] = {"iou_threshold": 0.7, "multi_label": True, "protocol": "yolo"}
