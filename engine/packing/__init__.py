"""The fast paths: no padding, no repeated prefix, no unread position."""

from engine.packing.families import FAMILIES, Family, Path, first_position
from engine.packing.packer import Packer, Tokens, pad, padding_id, shared_prefix
from engine.packing.states import layer_states

__all__ = [
    "FAMILIES",
    "Family",
    "Packer",
    "Path",
    "Tokens",
    "first_position",
    "layer_states",
    "pad",
    "padding_id",
    "shared_prefix",
]
