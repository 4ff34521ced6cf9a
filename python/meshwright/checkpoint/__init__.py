"""Checkpoints. An engine saves and loads them; the names here look at them without torch."""

from meshwright.checkpoint.folders import find_all, latest
from meshwright.checkpoint.manifest import CheckpointError, read_extra

__all__ = ["CheckpointError", "find_all", "latest", "read_extra"]
