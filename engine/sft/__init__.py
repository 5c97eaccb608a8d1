"""Supervised fine-tuning: chat formats, which tokens are taught, and a loss that never holds all the logits.

A file's record becomes a checked row (`rows`). The chat template renders a row as transcripts: texts with the spans
that the loss is on (`turns`). The encoder tokenises each transcript into a `LabelledSequence` (`encoder`).
"""
