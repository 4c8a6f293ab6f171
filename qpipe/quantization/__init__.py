"""Placement, calibration and simulation of integer arithmetic."""
