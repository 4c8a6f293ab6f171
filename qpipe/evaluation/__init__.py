"""Scores and times models and ONNX files, compares them with a baseline, and gates the result."""
