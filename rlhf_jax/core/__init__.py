"""The training machinery. It takes typed arguments, and depends on no config, workdir or algorithm name."""
