"""Training itself. It takes typed arguments, and knows nothing of configs, workdirs or named algorithms."""
