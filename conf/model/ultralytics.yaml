# An ultralytics checkpoint, through your own install of ultralytics. `model=best.pt` is short for:
#   model=ultralytics model.weights=best.pt
loader: ultralytics
weights: ???
trusted: false
