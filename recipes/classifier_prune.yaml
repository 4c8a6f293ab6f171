# Remove a classifier's weakest channels and recover its accuracy. The file stays in float.
#   qpipe +recipe=classifier_prune data=imagefolder data.root=/data/pets stages.prune.macs=0.5
defaults:
  - override /model: timm
  - _self_

goal:
  max_drop: 0.02

stages:
  float:    {uses: train, epochs: as_needed}
  prune:    {input: float}
  speedup:  {input: prune}
  recover:  {uses: train, input: speedup, teacher: float}
  export:   {input: recover}
  baseline: {uses: export, input: float}
  validate:
    input: export
    against: baseline
    max_drop: ${goal.max_drop}
    max_latency_ms: ${goal.max_latency_ms}
    max_size_mb: ${goal.max_size_mb}
    max_unlabelled_error: 0.3
