"""Reranking: groups and their formats, scorers, losses, evaluation and mining.

from engine.rerank import Reranker
ranking = Reranker("runs/my/best").rank("a query", ["one document", "another"])
"""

from engine.rerank.reranker import Reranker

__all__ = ["Reranker"]
