"""The kinds of result that nodes pass on. The DAG refuses a node whose input has the wrong kind."""

FLOAT = "float model"
SCHEDULED = "model that `train` must still prune"
SCHEDULED_SPARSITY = "model that `train` must still sparsify"
MASKED = "masked model"
QUANTIZED = "quantized model"
ONNX = "onnx file"

MODELS = (FLOAT, MASKED, QUANTIZED)
AFTER_TRAINING = {SCHEDULED: MASKED, SCHEDULED_SPARSITY: FLOAT}
