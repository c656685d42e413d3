"""The memory estimate, `--mode=plan` and `--mode=selftest`."""
