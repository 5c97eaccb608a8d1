"""What `engine.prompts.data` had."""

from engine.prompts.reading import LABEL, MOST_CLASSES, SECOND, TARGET, TEXT

__all__ = ["LABEL", "MOST_CLASSES", "SECOND", "TARGET", "TEXT"]
