"""Any path will do for a workdir, and a save that cannot be read costs no earlier one."""

import shutil
import sys
import threading

import jax
import pytest
from support import assert_close, assert_equal, small_config, train

from rlhf_jax import Policy, UserError, load_config
from rlhf_jax.run import modes
from rlhf_jax.workdir import checkpoints

SFT = {"algorithm": "sft", "train.checkpoint_every": 1}
NAMES = ["ppo[lr=1e-4]/run", 'a b/it\'s "so"', "x*y/**?", "100%/%41%s", "Größe/模型", "12:30/{a,b}#1"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), **SFT)


def test_save_resume_and_export_under_every_odd_character(tmp_path, plain):
    workdir, steps = tmp_path.joinpath(*NAMES), []
    with pytest.raises(ZeroDivisionError):
        train(workdir, {"on_step": lambda row, _: 1 / (row["step"] - 2)}, **SFT)
    resumed = train(workdir, {"on_step": lambda row, _: steps.append(row["step"])}, **SFT)
    assert_equal(resumed.state, plain.state)
    assert steps == [2, 3] and sorted(x.name for x in (workdir / "checkpoints").iterdir()) == ["2", "3"]
    shutil.rmtree(workdir / "export")
    modes.export(small_config(**SFT), workdir)
    assert_close(*(Policy.from_pretrained(x / "export").frozen for x in (workdir, plain.workdir)), 0)


def test_orbax_itself_can_read_a_checkpoint_from_such_a_path(tmp_path, plain, monkeypatch):
    """Reading would otherwise rebuild an index that the save had failed to write."""
    monkeypatch.setattr(checkpoints, "_restore_index", lambda path: None)
    hooks = sys.unraisablehook, threading.excepthook
    mesh = plain.state.step.sharding.mesh
    with jax.set_mesh(mesh), checkpoints.Checkpoints(tmp_path / "run[1]", keep=1) as saver:
        saver.save(plain.state)
    assert (sys.unraisablehook, threading.excepthook) == hooks
    assert (tmp_path / "run[1]/3/default/manifest.ocdbt").exists()


def test_a_config_may_lie_under_such_a_path(tmp_path):
    (folder := tmp_path.joinpath(*NAMES)).mkdir(parents=True)
    (folder / "c.py").write_text("import support\ndef get_config(name): return support.small_config(name)")
    assert load_config(f"{folder}/c.py:dpo").algorithm == "dpo"


def without_index(step):
    """As format 1 left a checkpoint under a path with brackets."""
    (step / "default" / "manifest.ocdbt").unlink()
    shutil.rmtree(step / "default" / "d")


def test_a_checkpoint_that_was_saved_without_its_index_is_recovered(tmp_path, plain):
    workdir = shutil.copytree(plain.workdir, tmp_path / "old[1]")
    without_index(workdir / "checkpoints" / "3")
    assert_equal(train(workdir, **SFT).state, plain.state)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # reads that Orbax abandons
def test_a_damaged_index_is_named(tmp_path, plain):
    folder = shutil.copytree(plain.workdir / "checkpoints", tmp_path / "checkpoints")
    for path in (folder / "3").rglob("d/*"):
        path.write_bytes(b"")
    with jax.set_mesh(plain.state.step.sharding.mesh), pytest.raises(UserError, match="its index is missing"):
        checkpoints.restore(folder, 3, plain.state)


def test_an_unreadable_save_deletes_no_earlier_one(tmp_path, monkeypatch):
    read = checkpoints.best_step

    def damaged(folder, step):
        if step == 2:
            (folder / "2" / "default" / "manifest.ocdbt").write_bytes(b"")
        return read(folder, step)

    monkeypatch.setattr(checkpoints, "best_step", damaged)
    with pytest.raises(UserError, match="2 cannot be read"):
        train(tmp_path, **SFT, **{"train.keep_checkpoints": 1})
    assert (tmp_path / "checkpoints" / "1").exists()
