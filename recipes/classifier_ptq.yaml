# Quantize a classifier without retraining it. One that does not know the classes is fine-tuned first.
#   qpipe +recipe=classifier_ptq model.name=resnet18.a1_in1k data=imagefolder data.root=/data/pets
defaults:
  - ptq
  - override /model: timm
