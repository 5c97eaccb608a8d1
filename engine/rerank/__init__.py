"""Reranking: scorers, their inputs, losses and evaluation.

from engine.rerank import Reranker
ranking = Reranker("runs/my/best").rank("a query", ["one document", "another"])
"""

from engine.rerank.reranker import Reranker
from engine.retrieval import judgements, mining, pool, reading, trec

__all__ = ["Reranker", "judgements", "mining", "pool", "reading", "trec"]
