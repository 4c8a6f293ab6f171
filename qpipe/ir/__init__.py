"""The ATen graph of a model, with its signature, operators, capture and storage."""
