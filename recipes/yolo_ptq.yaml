# Quantize a detector without retraining it. One that is not trained yet is trained in float first.
#   qpipe +recipe=yolo_ptq data=voc data.root=/data/cells
defaults:
  - ptq
