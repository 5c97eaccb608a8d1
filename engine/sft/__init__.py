"""Supervised fine-tuning: chat formats, which tokens are taught, and a loss that never holds all the logits.

A file's *record* becomes a checked *row* (`rows`). The chat template turns a row into *transcripts*: texts in which
some spans are *taught*, which is to say that they count in the loss (`turns`). The encoder makes each transcript a
*lesson*: token ids, the targets among them, and their weights (`encoder`).
"""
