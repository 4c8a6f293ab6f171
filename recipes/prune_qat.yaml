# Remove the weakest channels of a model of any task, recover its accuracy, then quantize it.
#   qpipe +recipe=prune_qat model=custom model._target_=mine.UNet model.weights=unet.pt data=masks data.root=/data/roads
stages:
  float:    {uses: train, epochs: as_needed}
  prune:    {input: float}
  speedup:  {input: prune}
  recover:  {uses: train, input: speedup, teacher: float}
  checkpoint: {input: recover}  # the pruned float model, for a source that has a checkpoint format
  quantize: {input: recover}
  qat:      {uses: train, input: quantize, teacher: float}
  export:   {input: qat}
  baseline: {uses: export, input: float}
  validate:
    input: export
    against: baseline
    max_drop: ${goal.max_drop}
    max_latency_ms: ${goal.max_latency_ms}
    max_size_mb: ${goal.max_size_mb}
    max_unlabelled_error: 0.3
