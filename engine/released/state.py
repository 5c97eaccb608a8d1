"""What `engine.state` had."""

from engine.state.shards import BUCKET_BYTES

__all__ = ["BUCKET_BYTES"]
