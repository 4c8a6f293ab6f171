"""The training loop, for float models and QAT alike."""
