"""The table of built-in templates, which `engine.rerank.published` has replaced."""

from engine.rerank.published import BGE, QWEN3

__all__ = ["BUILT_IN"]

BUILT_IN = {
    "qwen3": (QWEN3.template, QWEN3.instruction, QWEN3.answers),
    "bge": (BGE.template, BGE.instruction, BGE.answers),
}
