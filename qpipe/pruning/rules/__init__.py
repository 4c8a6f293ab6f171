"""One rule for each operator, which tracks channels through it. Importing this package registers them."""

from qpipe.pruning.rules import attention, elementwise, joins, layers, norms, reshapes, spatial

__all__ = ["attention", "elementwise", "joins", "layers", "norms", "reshapes", "spatial"]
