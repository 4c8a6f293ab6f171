# Make a classifier five times as fast as float: swap slow activations, prune to a measured latency, distil, quantize.
#   qpipe +recipe=classifier_fast data=imagefolder data.root=/data/pets stages.prune.latency_ms=2
defaults:
  - yolo_fast
  - override /model: timm
  - _self_

stages:
  recover: {lr: 0.002, feature_weight: 2}
