"""Structured pruning: channel groups, importance, masks, shrinking, and restoring the source module."""
