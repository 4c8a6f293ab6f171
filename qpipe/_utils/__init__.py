"""Errors, progress, signals and other plumbing that every layer uses."""
