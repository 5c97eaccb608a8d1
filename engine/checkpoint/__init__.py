"""Checkpoints that are adapter-sized, pickle-free, atomic and independent of the layout. See docs/checkpoints.md.

`save` and `load` work alone, in anyone's loop. `Run` keeps a whole run folder with them.
"""

from engine.checkpoint.run import Run, origin
from engine.checkpoint.tensors import load, save

__all__ = ["Run", "load", "origin", "save"]
