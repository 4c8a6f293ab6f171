"""Dataset readers and transforms. The readers import no torch."""
