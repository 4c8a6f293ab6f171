"""Graph-to-graph passes. Each module holds one pass, and its docstring states the guarantee."""
