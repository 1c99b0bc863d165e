"""The loss of a language model's head, computed without holding all logits."""
