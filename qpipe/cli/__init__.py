"""The command line, and what Hydra calls."""
