# Your own model. Keys that qpipe does not know are keyword arguments of _target_.
loader: custom
_target_: null
weights: null
