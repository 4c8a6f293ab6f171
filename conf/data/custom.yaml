# Batches from your own function: tensors, tuples or dicts.
format: custom
_target_: ???
arguments: {}
