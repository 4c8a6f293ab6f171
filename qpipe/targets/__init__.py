"""Which graphs each runtime runs fast."""
