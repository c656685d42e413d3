"""Text generation: logits processing, the decoding loop and beam search."""
