"""The PyTorch kernels behind the graph's operators."""
