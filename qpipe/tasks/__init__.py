"""What a model's outputs mean: labels, losses, metrics and drawing. Each subpackage is one task."""
