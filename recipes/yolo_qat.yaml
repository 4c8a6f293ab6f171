# Quantize a detector, then train it as it will run, with the float model as its teacher.
#   qpipe +recipe=yolo_qat data=voc data.root=/data/cells
defaults:
  - qat
