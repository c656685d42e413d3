import os

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Accelerators round float32 products to fewer bits by default, which no tolerance here allows for.
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """One fresh cache for all workers and the commands that they start, so that a program compiles once."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla")
    for name, value in (
        ("jax_compilation_cache_dir", folder),
        ("jax_persistent_cache_min_compile_time_secs", 0.05),
    ):
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
