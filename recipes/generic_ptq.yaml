# Quantize any module on your own batches, and judge it by its output error.
#   qpipe +recipe=generic_ptq model._target_=mine.Net model.weights=net.pt data._target_=mine.batches
defaults:
  - override /model: custom
  - override /data: custom

stages:
  quantize: {}
  export:   {input: quantize}
  baseline: {uses: export}
  validate:
    input: export
    against: baseline
    max_drop: ${goal.max_drop}
    max_latency_ms: ${goal.max_latency_ms}
    max_size_mb: ${goal.max_size_mb}
    max_unlabelled_error: 0.1
