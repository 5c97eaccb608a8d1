"""Supervised fine-tuning: chat formats, the loss mask, and a loss that never holds sequence × vocabulary logits."""
