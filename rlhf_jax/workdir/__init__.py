"""What a run writes: its folder, checkpoints, exports, evaluations and logs."""
