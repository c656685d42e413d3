"""Weights are loaded and exported a tensor at a time, and rounding them for computing loses nothing."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import assert_equal

from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.networks import Destination, ModelSettings, Networks
from rlhf_jax.parallel import sharding


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Forty matrices of 1 MB and some smaller ones, in float32."""
    source = Pretrained("tiny-random:llama,hidden_size=256,intermediate_size=1024,num_hidden_layers=14")
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("streaming") / "model"
    export(
        source, jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), source.shapes()), folder
    )
    return folder


def networks_of(folder, dtype, **tuning):
    return Networks.of_policy(ModelSettings(str(folder), dtype=dtype, **tuning))


def test_each_tensor_reaches_the_devices_in_its_final_type_and_layout(checkpoint, monkeypatch):
    sent, place = [], sharding.place
    monkeypatch.setattr(sharding, "place", lambda tree: sent.append(placed := place(tree)) or placed)
    with jax.set_mesh(sharding.make_mesh(fsdp=None)):
        frozen, *_ = networks_of(checkpoint, jnp.bfloat16, lora_rank=2).load(0)
    assert all(len(tree) == 1 for tree in sent)
    assert {id(x) for x in jax.tree.leaves(sent)} == {id(x) for x in jax.tree.leaves(frozen)}
    matrices = [x for x in jax.tree.leaves(frozen) if x.ndim == 2]
    assert all(x.addressable_shards[0].data.nbytes == x.size * 2 // 8 for x in matrices)


def test_rounding_changes_no_trained_weight_fingerprint_or_export(checkpoint, tmp_path):
    exact = networks_of(checkpoint, jnp.float32, trained_blocks=1).load(0)
    networks = networks_of(checkpoint, jnp.bfloat16, trained_blocks=1)
    frozen, trained, fingerprints = networks.load(0)
    assert_equal(trained, exact[1])
    assert fingerprints == exact[2]

    tracemalloc.start()
    destination = Destination(tmp_path / "export", "float32", say=lambda _: None)
    networks.export(networks, networks.unrounded(frozen), trained, destination)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (checkpoint / "model.safetensors").stat().st_size / 4
    assert_equal(*(load_file(folder / "model.safetensors") for folder in (tmp_path / "export", checkpoint)))
