"""What people see: the screen, metrics.jsonl and the trackers."""

from engine.log.metrics import History, Metrics
from engine.log.scores import HigherIsBetter, LowerIsBetter, Score
from engine.log.screen import Progress, counted, is_main, records, say, say_once, table, warn, warn_once

__all__ = [
    "HigherIsBetter",
    "History",
    "Metrics",
    "LowerIsBetter",
    "Progress",
    "Score",
    "counted",
    "is_main",
    "records",
    "say",
    "say_once",
    "table",
    "warn",
    "warn_once",
]
