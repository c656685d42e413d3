"""The one update and the one loop, with checkpoints and logs."""
