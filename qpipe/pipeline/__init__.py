"""Composition, the stage registry, the DAG, the cache, the runner and tracking. Imports no torch."""
