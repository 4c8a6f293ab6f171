"""The pages of runs and sweeps, and the selection of the trial to ship. This package never imports torch."""
