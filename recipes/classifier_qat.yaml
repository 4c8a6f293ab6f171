# Quantize a classifier, then train it as it will run, with the float model as its teacher.
#   qpipe +recipe=classifier_qat model.name=resnet18.a1_in1k data=imagefolder data.root=/data/pets
defaults:
  - qat
  - override /model: timm
