"""Sampling from a model: the rules that shape logits, and the decoding loop."""
