"""Draw a detector's boxes: python draw_boxes.py model.onnx photo.jpg result.png

The file must be exported with preprocess=true and nms=batch. This script needs neither qpipe nor PyTorch.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageOps

model_path, photo_path, output_path = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path, providers=["CPUExecutionProvider"])
metadata = session.get_modelmeta().custom_metadata_map
classes = json.loads(metadata["classes"])
preprocessing = json.loads(metadata["preprocessing"])
photo = ImageOps.exif_transpose(Image.open(photo_path))

# Scale the photo as the metadata says, then pad or crop it to the input's size.
resize = preprocessing["resize"]
height, width = preprocessing["size"]
scale = np.array([width / photo.width, height / photo.height])
if resize.startswith("letterbox"):
    scale[:] = scale.min()
elif resize == "crop":
    scale[:] = scale.max()
elif resize == "none":
    scale[:] = 1
if resize.endswith("crop"):
    scale /= preprocessing["crop_fraction"]
scaled_size = np.maximum(1, (scale * photo.size).round()).astype(int)
offset = np.zeros(2, int) if resize == "letterbox_top_left" else ((width, height) - scaled_size) // 2
mode = {"gray": "L", "rgba": "RGBA"}.get(preprocessing["channels"], "RGB")
resampling = Image.Resampling[preprocessing["interpolation"].upper()]
fill_colour = tuple(round(255 * mean) if resize == "letterbox_crop" else 114 for mean in preprocessing["mean"])
canvas = Image.new(mode, (width, height), fill_colour)
canvas.paste(photo.convert(mode).resize(scaled_size.tolist(), resampling), offset.tolist())

pixels = np.atleast_3d(canvas).transpose(2, 0, 1)[None]
counts, boxes, scores, labels = session.run(None, {session.get_inputs()[0].name: pixels})[:4]
photo = photo.convert("RGB")
draw = ImageDraw.Draw(photo)
for index in range(counts[0, 0]):
    box = ((boxes[0, index].reshape(2, 2) - offset) / scale).flatten().tolist()
    name = classes[labels[0, index]]
    draw.rectangle(box, outline="red", width=2)
    draw.text(box[:2], f"{name} {scores[0, index]:.2f}", fill="red")
    print(json.dumps([name, *box]))
photo.save(output_path)
