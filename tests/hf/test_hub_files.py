"""Hub names, against a cache that the test builds and a stand-in for the download."""

import types

import huggingface_hub
import pytest
from huggingface_hub import constants, errors
from model_cases import case_checkpoint

from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Files

MAIN, OLDER = "a" * 40, "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The cache entry of `lab/model`, whose `older` branch has another family than `main`."""
    repository = tmp_path / "models--lab--model"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, case in (("main", MAIN, "gpt2"), ("older", OLDER, "llama")):
        (repository / "refs" / branch).write_text(commit)
        case_checkpoint(repository / "snapshots" / commit, case)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repository


def hub_error(kind):
    return kind("refused", response=types.SimpleNamespace(headers={}, request=None, status_code=404))


def serve(monkeypatch, folder, failures):
    """Downloads come from `folder`, except that the files in `failures` raise."""

    def download(name, file, revision):
        if file in failures:
            raise failures[file]
        if not (folder / file).exists():
            raise hub_error(errors.RemoteEntryNotFoundError)
        return str(folder / file)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def test_revisions_load_offline(repository):
    assert "positions" in Pretrained("lab/model").load()["embed"]
    assert "gate" in Pretrained("lab/model@older").load()["block_0"]["mlp"]
    assert Files("lab/model", "older").json("config.json") == Pretrained("lab/model@older").config


def test_a_revision_that_cannot_apply_is_refused(repository):
    with pytest.raises(UserError, match="another revision"):
        Files("lab/model@older", "main")
    with pytest.raises(UserError, match="is a folder"):
        Files(str(repository / "snapshots" / MAIN), "older")


def test_a_folder_may_have_an_at_sign(tmp_path):
    assert Pretrained(case_checkpoint(tmp_path / "run@3", "gpt2")).arch.layers == 2


@pytest.mark.parametrize("name", ["lab/model", "lab/other"])
def test_offline_mode_is_blamed_for_what_the_cache_lacks(name, repository):
    (repository / "snapshots" / MAIN / "model.safetensors").unlink()
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        Pretrained(name).load()


@pytest.mark.parametrize(
    "failure", [errors.LocalEntryNotFoundError("timed out"), ConnectionError("timed out")]
)
def test_a_network_failure_is_not_a_missing_file(failure, repository, monkeypatch):
    serve(monkeypatch, repository / "snapshots" / MAIN, {"model.safetensors": failure})
    (repository / "snapshots" / MAIN / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors .*could not be fetched \(timed out\)"):
        Pretrained("lab/model").load()


def test_a_mirrors_plain_404_is_a_missing_file(repository, monkeypatch):
    failure = errors.LocalEntryNotFoundError("not in the cache")
    failure.__cause__ = hub_error(errors.HfHubHTTPError)
    serve(monkeypatch, repository / "snapshots" / MAIN, {"adapter_config.json": failure})
    assert "block_1" in Pretrained("lab/model").load()


def test_a_cached_model_loads_while_the_hub_is_down(repository, monkeypatch):
    absent = ["adapter_config.json", "rlhf_jax.safetensors"]
    (repository / ".no_exist" / MAIN).mkdir(parents=True)
    for file in absent:
        (repository / ".no_exist" / MAIN / file).touch()
    down = dict.fromkeys(absent, errors.LocalEntryNotFoundError("timed out"))
    serve(monkeypatch, repository / "snapshots" / MAIN, down)
    assert "block_1" in Pretrained("lab/model").load()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated.* HF_TOKEN"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
        (errors.RepositoryNotFoundError, "neither a folder nor a model"),
    ],
)
def test_the_hubs_refusals_are_explained(kind, message, tmp_path, monkeypatch):
    serve(monkeypatch, tmp_path, {"config.json": hub_error(kind)})
    with pytest.raises(UserError, match=message):
        Pretrained("lab/model@v9").load()
