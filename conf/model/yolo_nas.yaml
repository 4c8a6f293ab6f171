# YOLO-NAS, from your own install of modern-yolonas:
#   model=yolo_nas model.weights=best.pth model.num_classes=3
loader: custom
_target_: modern_yolonas.yolo_nas_s
num_classes: 80
weights: ???
preprocessing: {size: 640, resize: letterbox, mean: [0, 0, 0], std: [1, 1, 1]}
outputs: [boxes, scores]
