"""Prompt tuning: its tables, its three kinds of prompt, and its metrics."""
