"""From examples to this rank's micro-batches, in step with every other rank.

An *encoder* turns an example into *pieces*, each of which goes through the model in one call. Every rank makes the
same number of calls, so one that has too few pieces repeats one as *filler*, which has no weight.
"""

from engine.batches.passes import Call, repeatable
from engine.batches.pieces import Encoder, MicroBatch, Piece, PrefixEstimate, Share
from engine.batches.prediction import evaluating, predict, predict_shares
from engine.batches.training import Step, Steps

__all__ = [
    "Call",
    "Encoder",
    "MicroBatch",
    "Piece",
    "PrefixEstimate",
    "Share",
    "Step",
    "Steps",
    "evaluating",
    "predict",
    "predict_shares",
    "repeatable",
]
