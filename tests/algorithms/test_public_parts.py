"""The shipped algorithms use only what a user's own algorithm can."""

import ast
import importlib
import shutil

import pytest
from support import ROOT, assert_close, timeless_metrics

import rlhf_jax

FOLDER = ROOT / "rlhf_jax" / "algorithms"
FILES = [path for path in sorted(FOLDER.glob("*.py")) if path.stem not in ("__init__", "coati_experience")]
PUBLIC_MODULES = ("extend", "losses", "advantages", "logprobs", "settings", "algorithms.ppo")


def public_names():
    modules = ["rlhf_jax", *(f"rlhf_jax.{name}" for name in PUBLIC_MODULES)]
    return {f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__}


def library_names(source):
    """The dotted names that a file imports from the library, or reads from a module such as `losses`."""
    nodes, names, modules = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would fail in a copy of the file."
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
            if node.module == "rlhf_jax":
                modules |= {x.asname or x.name: x.name for x in node.names if x.name in PUBLIC_MODULES}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            names.add(f"rlhf_jax.{modules[node.value.id]}.{node.attr}")
    return {name for name in names if name.startswith("rlhf_jax")}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_algorithm_imports_only_public_names(path):
    names = library_names(path.read_text())
    if path.stem == "reader":  # it belongs to one task
        names = {name for name in names if not name.startswith("rlhf_jax.tasks.rewriting.")}
    assert names and not names - public_names()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "recipe"), [("ilql", "ilql_sentiment"), ("nlpo", "nlpo_tldr")])
def test_a_copy_outside_the_package_trains_to_the_same_numbers(one_device, tmp_path, name, recipe):
    file = shutil.copy(FOLDER / f"{name}.py", tmp_path / f"my_{name}.py")

    def train(algorithm, folder):
        config = rlhf_jax.load_config(f"configs/{recipe}.py:tiny", algorithm=algorithm, log={"quiet": True})
        return rlhf_jax.train(config, tmp_path / folder)

    shipped, copied = train(name, "shipped"), train(f"{file}:{name.upper()}", "copied")
    processor = copied.policy.networks.processor_shapes
    assert not type(processor).__module__.startswith("rlhf_jax.")
    assert_close(copied.state.trained, shipped.state.trained)
    assert copied.summary["after"] == pytest.approx(shipped.summary["after"], rel=1e-3, abs=1e-5)
    metrics = timeless_metrics(shipped.workdir)
    assert len(metrics) == 10
    for row, expected in zip(timeless_metrics(copied.workdir), metrics, strict=True):
        assert row == pytest.approx(expected, rel=1e-3, abs=1e-5)
