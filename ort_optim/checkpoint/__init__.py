"""Checkpoints: their bytes, what they hold, and whether one fits a run."""
