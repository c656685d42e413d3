"""Workdirs in a bucket, and what goes wrong around a workdir: one message, and no checkpoint lost."""

import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from etils import epath
from support import PROMPTS, assert_equal, timeless_metrics, train

from rlhf_jax import UserError
from rlhf_jax.main import main
from rlhf_jax.workdir import checkpoints, folders

CONSTANT = {"optimizer.schedule": "constant", "train.keep_checkpoints": 1}
FLAGS = ["--config=configs/sft_tldr.py:tiny", "--config.mesh.data=1"]
FLAGS += ["--config.train.keep_checkpoints=1", "--config.train.checkpoint_every=1", "--config.log.quiet"]
FLAGS += ["--config.model.name=tiny-random:gpt2,n_embd=128"]


@pytest.mark.slow
def test_a_bucket_gets_whole_files_and_resumes(tmp_path, monkeypatch):
    """A folder stands in for the bucket, and refuses to be appended to."""
    bucket, plain_open = tmp_path / "bucket", Path.open

    def no_appending(path, mode="r", *args, **kwargs):
        assert not (path.is_relative_to(bucket) and set(mode) & set("a+"))
        return plain_open(path, mode, *args, **kwargs)

    for module in ("folders", "checkpoints"):
        monkeypatch.setattr(f"rlhf_jax.workdir.{module}.is_remote", lambda name: str(bucket) in str(name))
    monkeypatch.setattr(Path, "open", no_appending)
    train(bucket, **CONSTANT)
    (bucket / "export" / "mine.json").write_text("{}")
    resumed, local = (train(x, **CONSTANT, **{"train.steps": 5}) for x in (bucket, tmp_path / "local"))
    assert_equal(resumed.state, local.state)
    assert timeless_metrics(bucket) == timeless_metrics(local.workdir) and resumed.summary == local.summary
    assert set(os.listdir(bucket / "export")) == {"mine.json", *os.listdir(local.workdir / "export")}
    weights = [(x / "export/model.safetensors").read_bytes() for x in (bucket, local.workdir)]
    assert weights[0] == weights[1]
    assert "step 5 of 5" in (bucket / "report.html").read_text() and not (bucket / ".lock").exists()


EXPORT = ["export/config.json", "export/model.safetensors", "export/tokenizer.json", "export/value.json"]
EXPORT += ["export_critic/config.json", "export_critic/model.safetensors"]
EXPORT += ["export_adapter/adapter_config.json", "export_adapter/adapter_model.safetensors"]


def upload(bucket, version, operations=None):
    """Whether an export was uploaded within that many operations on files. The next one is cut short."""
    counter, unlink = itertools.count(), Path.unlink

    def proceed():
        if next(counter) == operations:
            raise ConnectionError

    def copy(source, target, overwrite):
        target.touch()
        proceed()
        target.write_bytes(source.read_bytes())

    def delete(path, missing_ok=False):
        proceed()
        unlink(path, missing_ok)

    def rmtree(folder):
        for path in sorted(filter(Path.is_file, Path(folder).rglob("*")), reverse=True):
            delete(path)
        shutil.rmtree(folder)

    with (
        mock.patch.object(folders, "is_remote", lambda _: True),
        mock.patch.multiple(type(epath.Path(bucket)), copy=copy, rmtree=rmtree),
        mock.patch.object(Path, "unlink", delete),
    ):
        try:
            with folders.opened(bucket) as workdir:
                for name in EXPORT:
                    (workdir.files / name).parent.mkdir(exist_ok=True)
                    (workdir.files / name).write_text(json.dumps({"version": version}))
        except ConnectionError:
            return False
    return True


def whole_exports(bucket):
    """Their versions. A folder with a config would load, so it must be whole and match its neighbours."""
    versions = []
    for root in (bucket, bucket / "export.new"):
        texts = {x: (root / x).read_text() if (root / x).exists() else "" for x in EXPORT}
        loading = {x.partition("/")[0] for x in EXPORT if x.endswith("config.json") and texts[x]}
        found = {texts[x] for x in EXPORT if x.partition("/")[0] in loading}
        assert len(found) <= 1, texts
        versions += [json.loads(found.pop())["version"]] if len(loading) == 3 else []
    return versions


def test_an_interrupted_upload_leaves_a_whole_export_and_no_mix(tmp_path):
    """Interrupted at every operation, and then again early in the rerun."""
    for operations in itertools.count():
        bucket = tmp_path / str(operations)
        assert upload(bucket, "old")
        if upload(bucket, "new", operations):
            break
        assert whole_exports(bucket)
        assert not upload(bucket, "newer", 6) and whole_exports(bucket)
        assert upload(bucket, "last") and whole_exports(bucket) == ["last"]
    assert operations > len(EXPORT) and whole_exports(bucket) == ["new"]
    assert sorted(os.listdir(bucket)) == ["export", "export_adapter", "export_critic"]


def test_a_bucket_that_cannot_hold_checkpoints_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(folders.epath, "Path", pytest.fail)  # so that nothing can be contacted
    with pytest.raises(UserError, match="only to a folder or a gs:// bucket"):
        train("s3://bucket/run")


def test_orbax_gets_a_buckets_address_as_it_is(monkeypatch):
    """Orbax is replaced, so nothing is contacted."""
    import orbax.checkpoint as ocp

    monkeypatch.setattr(ocp, "CheckpointManager", manager := mock.MagicMock())
    monkeypatch.setattr(ocp, "PyTreeCheckpointer", reader := mock.MagicMock())
    folder = folders.as_path("gs://bucket/run") / "checkpoints"
    with checkpoints.Checkpoints(folder, 1):
        checkpoints.restore(folder, 3, {})
    assert os.fspath(manager.call_args.args[0]) == "gs://bucket/run/checkpoints"
    assert (
        os.fspath(reader().__enter__().restore.call_args.args[0]) == "gs://bucket/run/checkpoints/3/default"
    )


@pytest.mark.slow
def test_a_run_without_a_first_validation_keeps_its_summary(tmp_path):
    run = functools.partial(train, tmp_path, {"test_data": PROMPTS[:2]}, **{"evaluation.before": False})
    summary = run().summary
    assert set(summary) == {"data", "after", "result", "test"}
    # As if the run had been stopped before its test. The marked result shows that it is not measured again.
    stopped = {name: summary[name] for name in ("data", "result")} | {"after": {"reward": 123.0}}
    (tmp_path / "summary.json").write_text(json.dumps(stopped))
    resumed = run().summary
    assert resumed["after"] == stopped["after"] and resumed["test"]["reward"] == summary["test"]["reward"]


def test_a_second_run_in_the_same_process_is_refused(tmp_path):
    with folders.opened(tmp_path), pytest.raises(UserError, match="Another run is using"):
        train(tmp_path)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    keeping = ["--config.train.steps=2", "--config.train.keep_checkpoints=2"]
    assert main([*FLAGS, f"--workdir={folder}", *keeping]) == 0
    return folder


def full_disk(workdir):
    """No file may grow past 100 kB. The logs stay below that, and one matrix of the model has 262 kB.

    Orbax deals arrays out to files by timing, so a large sum of small arrays would not always fail.
    """
    limit = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)"
    cache = f"JAX_COMPILATION_CACHE_DIR={workdir.parent / 'cache'}"  # whose files are cut short too
    return ["env", cache, sys.executable, "-c", f"{limit}; os.execv(sys.argv[1], sys.argv[1:])"]


def read_only(workdir):
    workdir.chmod(0o555)
    return ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []


def damaged(workdir):
    for path in (workdir / "checkpoints" / "2").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-100])
    return []


def assert_one_message(workdir, message, prefix=(), flags=()):
    """Runs the command as a program, so that everything on its stderr is seen."""
    saved = {path: path.read_bytes() for path in (workdir / "checkpoints").rglob("*") if path.is_file()}
    command = [sys.executable, "-m", "rlhf_jax.main", *FLAGS, f"--workdir={workdir}", *flags]
    failed = subprocess.run([*prefix, *command, "--config.train.steps=4"], capture_output=True, text=True)
    assert failed.returncode == 2 and message in failed.stderr, failed.stderr
    assert failed.stderr.count("\n") == 1, failed.stderr
    assert all(path.read_bytes() == content for path, content in saved.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (full_disk, "cannot be written: File too large"),
        (read_only, "cannot be written: Permission denied"),
        (damaged, "checkpoints/2 cannot be read"),
    ],
)
def test_trouble_gives_one_message_and_loses_nothing(tmp_path, earlier, trouble, message):
    workdir = shutil.copytree(earlier, tmp_path / "run")
    assert_one_message(workdir, message, trouble(workdir))
    workdir.chmod(0o755)
    if trouble is damaged:
        shutil.move(workdir / "checkpoints" / "2", tmp_path)
    if trouble is not read_only:
        assert main([*FLAGS, f"--workdir={workdir}", "--config.train.steps=4"]) == 0
        assert [row["step"] for row in timeless_metrics(workdir)] == [1, 2, 3, 4]


@pytest.mark.slow
def test_an_unreachable_hub_gives_one_message(tmp_path):
    with socket.socket() as refusing:  # bound, but not listening
        refusing.bind(("127.0.0.1", 0))
        endpoint = f"HF_ENDPOINT=http://127.0.0.1:{refusing.getsockname()[1]}"
        prefix = ["env", endpoint, "HF_HUB_OFFLINE=0", "NO_PROXY=127.0.0.1", "no_proxy=127.0.0.1"]
        assert_one_message(tmp_path, "could not be fetched", prefix, ["--config.model.name=nobody/nothing"])


def test_a_workdir_that_another_process_has_locked_is_refused(tmp_path, capsys):
    holder = "import fcntl; fcntl.lockf(file := open('.lock', 'a'), fcntl.LOCK_EX); input('locked\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], cwd=tmp_path, **pipes) as other:
        other.stdout.readline()
        status = main([*FLAGS, f"--workdir={tmp_path}"])
        other.communicate(b"\n")
    assert status == 2 and "Another run is using" in capsys.readouterr().err


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"has format 99, but this version reads up to \d\. Upgrade"):
        train(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {"format": 99}
