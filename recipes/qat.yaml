# Quantize a model of any task, then train it as it will run, with the float model as its teacher.
#   qpipe +recipe=qat model=custom model._target_=mine.UNet model.weights=unet.pt data=masks data.root=/data/roads
stages:
  float:    {uses: train, epochs: as_needed}
  quantize: {input: float}
  qat:      {uses: train, input: quantize, teacher: float}
  export:   {input: qat}
  baseline: {uses: export, input: float}
  validate:
    input: export
    against: baseline
    max_drop: ${goal.max_drop}
    max_latency_ms: ${goal.max_latency_ms}
    max_size_mb: ${goal.max_size_mb}
    max_unlabelled_error: 0.2
