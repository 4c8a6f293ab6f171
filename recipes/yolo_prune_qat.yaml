# Remove a detector's weakest channels, recover its accuracy, then quantize it.
#   qpipe +recipe=yolo_prune_qat data=voc data.root=/data/cells stages.prune.ratio=0.3
defaults:
  - prune_qat
  - _self_

goal:
  max_drop: 0.02
