# YOLOX, from your own install of pixeltable-yolox:
#   model=yolox model.weights=yolox_s.pth model._args_.0.name=yolox_s model.num_classes=3 model.preprocessing.size=640
loader: custom
_target_: qpipe.sources.custom.yolox.build_model
_args_:
  - _target_: yolox.config.YoloxConfig.get_named_config
    name: yolox_nano
num_classes: 80
weights: ???
preprocessing:  # BGR, from 0 to 255
  size: 416
  resize: letterbox_top_left
  channels: bgr
  mean: [0, 0, 0]
  std: [0.00392156862745098, 0.00392156862745098, 0.00392156862745098]
outputs: [cxcywh_objectness_scores]
