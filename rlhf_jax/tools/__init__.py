"""The memory estimate, the memory plan and the self-test. Only `run` and `main` import them."""
