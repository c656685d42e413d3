"""`--mode=selftest` passes on a sound machine, and fails when something is wrong."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from rlhf_jax.main import main
from rlhf_jax.models import attention
from rlhf_jax.models.attention import plain
from rlhf_jax.tools import model_checks
from rlhf_jax.tools import selftest as tool

ONE_LAYER = ",num_hidden_layers=1"  # compiles sooner


@pytest.fixture
def selftest(tmp_path, monkeypatch):
    """Runs the given checks and timings in `tmp_path`, and returns the exit status and the report."""

    def run(checked, timed=()):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(tool, "CHECKS", checked)
        monkeypatch.setattr(tool, "TIMINGS", timed)
        return main(["--mode=selftest"]), json.loads((tmp_path / "selftest.json").read_text())

    return run


@pytest.fixture
def retraced():
    """A patched function must neither meet an earlier trace nor leave one behind."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
def test_the_selftest_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tool, "SMALL", "tiny-random:llama" + ONE_LAYER)
    for module in (tool, model_checks):
        monkeypatch.setattr(module, "CAUSAL", module.CAUSAL + ONE_LAYER)
    monkeypatch.setitem(tool.PPO, "model.name", tool.PPO["model.name"] + ONE_LAYER)
    assert main(["--mode=selftest", f"--workdir={tmp_path / 'new'}"]) == 0
    report = json.loads((tmp_path / "new" / "selftest.json").read_text())
    verdicts = {name: result["passed"] for name, result in report["checks"].items()}
    assert list(verdicts.values()) == [True] * len(tool.CHECKS)
    assert report["timings"]["decoding"]["share_of_bandwidth"] > 0
    assert report["timings"]["update"]["share_of_product"] > 0
    block = capsys.readouterr().out.split("```")[1]
    assert f"jax {jax.__version__}" in block and str(tmp_path) not in block


@pytest.mark.slow
def test_a_wrong_attention_mask_fails_the_selftest(selftest, monkeypatch, retraced):
    visible = plain.AttentionMetadata.visible

    def one_too_wide(metadata, *args):
        return visible(metadata.replace(window=metadata.window and metadata.window + 1), *args)

    monkeypatch.setattr(plain.AttentionMetadata, "visible", one_too_wide)
    status, report = selftest([model_checks.plain_attention])
    assert status == 1 and report["checks"]["plain_attention"]["passed"] is False


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_the_selftest_judges_a_fused_kernel(selftest, monkeypatch, sound):
    def kernel(query, *args):
        """Its output is right either way, but an unsound one gives the query no gradient."""
        query = query if sound else jax.lax.stop_gradient(query)
        return plain.attend(query, *args)

    name = f"kernel_{sound}"  # a name of its own, since traces are cached by name
    monkeypatch.setitem(attention.KERNELS, name, kernel)
    monkeypatch.setattr(attention, "choose", lambda *_: (name, ""))
    for case in ("CAUSAL", "WINDOWED"):
        monkeypatch.setattr(model_checks, case, "tiny-random:mistral" + ONE_LAYER)
    status, report = selftest([model_checks.fused_attention])
    result = report["checks"]["fused_attention"]
    assert (status, result["passed"]) == (int(not sound), sound) and name in result["message"]


def test_having_no_fused_kernel_is_a_failure_where_one_should_run(selftest, monkeypatch):
    monkeypatch.setattr(model_checks, "fastest_dtype", lambda: "bfloat16")
    monkeypatch.setattr(attention, "choose", lambda *_: ("tiled", "cudnn does not run here"))
    status, report = selftest([model_checks.fused_attention])
    result = report["checks"]["fused_attention"]
    assert status == 1 and result["passed"] is False and "does not run here" in result["message"]


@pytest.mark.parametrize("part", ["checks", "timings"])
def test_an_exception_is_a_failure_and_the_rest_still_run(selftest, capsys, part):
    def broken(scratch):
        raise OSError(f"no room for '{Path.home() / 'project'}' or {scratch}")

    def later(_):
        return {"passed": True, "message": "Fine."}

    status, report = selftest([broken, later]) if part == "checks" else selftest([], [broken, later])
    assert status == 1 and [x["passed"] for x in report[part].values()] == [False, True]
    assert "OSError: no room for '<path>' or <path>\n" in capsys.readouterr().out.split("```")[1]


@pytest.mark.parametrize("flag", ["--config=configs/ppo_tldr.py", "--config.seed=1", "--process_id=0"])
def test_the_selftest_refuses_other_flags(capsys, flag):
    assert main(["--mode=selftest", flag]) == 2
    assert f"takes only --workdir, not {flag.partition('=')[0]}" in capsys.readouterr().err


def test_the_selftest_refuses_a_workdir_that_is_a_file(capsys):
    assert main(["--mode=selftest", f"--workdir={__file__}"]) == 2
    assert "Choose another --workdir" in capsys.readouterr().err


def test_the_selftest_imports_without_the_packages_for_data_and_reports():
    absent = dict.fromkeys(["datasets", "jinja2", "pyarrow", "rouge_score", "tensorboardX"])
    code = f"import sys; sys.modules.update({absent}); import rlhf_jax.tools.selftest"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_other_modes_need_a_config(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--mode=plan"])
    assert "give a --config" in capsys.readouterr().err
