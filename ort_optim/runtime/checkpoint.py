"""The public path for reading a checkpoint without an optimizer."""

from ort_optim.checkpoint.files import Summary, read_summary

__all__ = ["Summary", "read_summary"]
