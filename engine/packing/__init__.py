"""The fast paths: no padding, no repeated prefix, no unread position."""

from engine.packing.packer import FAMILIES, Family, Packer, Tokens, first_position, pad, shared_prefix

__all__ = ["FAMILIES", "Family", "Packer", "Tokens", "first_position", "pad", "shared_prefix"]
