"""The form in which `YOLO(path)` loads an exported file without any argument."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from qpipe.ir.signature import ModelSignature
from qpipe.sources.source import DropInForm

if TYPE_CHECKING:
    import onnx_ir as ir


class UltralyticsDropInForm(DropInForm):
    """Its `options` are the metadata that no stage changes: `task`, `head`, `stride`, `end2end` and `kpt_shape`."""

    export_defaults = {"batch": 1}  # as in ultralytics' own export; runtimes optimize static shapes best

    def adjust_graph(self, graph: ir.Graph, signature: ModelSignature) -> None:
        # ultralytics takes a named batch axis of an output to mean a dynamic size, and then passes other sizes.
        if signature.dynamic_batch and not signature.inputs[0].free:
            for output in graph.outputs:
                if output.shape is not None:
                    output.shape = type(output.shape)([None, *output.shape[1:]])

    def create_metadata(self, signature: ModelSignature) -> dict[str, str]:
        # ultralytics reads each value as a Python literal, which JSON's `true` and string keys would break.
        return {key: str(value) for key, value in self._describe_file(signature).items()}

    def complete_native_model(self, directory: Path, signature: ModelSignature) -> None:
        text = yaml.safe_dump(self._describe_file(signature), allow_unicode=True, sort_keys=False)
        (directory / "metadata.yaml").write_text(text, encoding="utf-8")

    def _describe_file(self, signature: ModelSignature) -> dict[str, Any]:
        (image,) = signature.inputs
        batch_size, channel_count, height, width = image.shape
        return {
            **self.options,
            "batch": batch_size or 1,
            "imgsz": [height, width],
            "channels": channel_count,
            "names": dict(enumerate(signature.classes or ())),
            "args": {"batch": batch_size or 1, "dynamic": bool(image.free), "nms": None},
        }
