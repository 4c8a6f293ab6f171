"""Where a file is run and timed."""
