# A float model from qpipe.save or from an earlier run: model=saved model.path=outputs/.../float/model
loader: custom
_target_: qpipe.load
path: ???
