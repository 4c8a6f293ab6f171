"""How a file or a name becomes a graph. Each subpackage is one source."""
