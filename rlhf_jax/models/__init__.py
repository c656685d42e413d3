"""One transformer for every family, its heads and overlays, and Hugging Face checkpoints."""
