import functools
import gc
import os

import jax
import pytest

SETTINGS = {
    "jax_num_cpu_devices": 8,
    # Accelerators round float32 products to fewer bits by default, which no tolerance here allows for.
    "jax_default_matmul_precision": "highest",
    # The models are tiny, so nearly all the time goes to compiling.
    "jax_disable_most_optimizations": True,
    "jax_traceback_in_locations_limit": 0,
    "jax_persistent_cache_min_compile_time_secs": 0.05,
}
if jax.__version_info__ < (0, 11):  # these compile twice as fast; a version without the flag would abort
    FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {FLAGS}"

# Two workers share the cores, and PyTorch's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")])
)


def configure(name, value):
    """For this process, and for those that it starts."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


for setting in SETTINGS.items():
    configure(*setting)


def pytest_configure(config):
    """All workers, the commands that they start and later test runs share compiled programs."""
    if hasattr(config, "cache"):
        configure("jax_compilation_cache_dir", str(config.cache.mkdir("xla")))
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    """Speeds up the tracing that a test does outside a trainer too."""
    from rlhf_jax.parallel.compiler import with_stack_room

    item.runtest = functools.partial(with_stack_room, item.runtest)


def pytest_runtest_logfinish():
    """JAX's caches grow to millions of objects, which the garbage collector would scan again and again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that is the same for all workers of this test run."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session")
def shared_run(shared_folder):
    """A function from the name of an algorithm to its finished `SharedRun`."""
    from shared_runs import SharedRun

    return lambda algorithm: SharedRun(algorithm, shared_folder / "runs" / algorithm).finish()


@pytest.fixture(autouse=True, scope="session")
def state_folder(shared_folder):
    """Keeps the marks of trusted code out of the home folder, and lets workers open each other's runs."""
    os.environ["XDG_STATE_HOME"] = str(shared_folder / "state")


@pytest.fixture(autouse=True)
def data_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setattr("rlhf_jax.data.cache.cache_folder", lambda: folder)


@pytest.fixture
def one_device(monkeypatch):
    """For tests of recipes and scripts, which would otherwise take all eight devices and twice the time."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)
