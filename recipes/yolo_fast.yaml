# Make a detector five times as fast as float: swap slow activations, prune to a measured latency, distil, quantize.
#   qpipe +recipe=yolo_fast data=voc data.root=/data/cells stages.prune.speedup=4
stages:
  float:    {uses: train, epochs: as_needed, longer: 1.5}
  rewrite:  {input: float}
  adapt:    {uses: train, input: rewrite, teacher: float, epochs: as_needed, lr: 0.001, feature_weight: 1}
  prune:    {input: adapt, speedup: 5}
  speedup:  {input: prune}
  recover:  {uses: train, input: speedup, teacher: float, longer: 5, optimizer: muon, lr: 0.004, feature_weight: 10}
  quantize: {input: recover}
  qat:      {uses: train, input: quantize, teacher: float, epochs: 2}
  export:   {input: qat}
  baseline: {uses: export, input: float}
  validate:
    input: export
    against: baseline
    max_drop: ${goal.max_drop}
    max_latency_ms: ${goal.max_latency_ms}
    max_size_mb: ${goal.max_size_mb}
    max_unlabelled_error: 0.3
