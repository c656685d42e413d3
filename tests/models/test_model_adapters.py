"""LoRA and bottleneck adapters as overlays."""

import functools

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from model_cases import (
    assert_close,
    assert_same_tree,
    case_checkpoint,
    our_outputs,
    quick_jit,
    trained_overlay,
)

from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import adapters
from rlhf_jax.models.layers import Bottleneck
from rlhf_jax.models.overlays import overlay
from rlhf_jax.parallel import sharding

LORA = functools.partial(adapters.lora, rank=2)
BOTTLENECK = functools.partial(adapters.bottleneck, width=6)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return Pretrained(case_checkpoint(tmp_path_factory.mktemp("t5"), "flan-t5"))


@pytest.mark.parametrize("make", [LORA, BOTTLENECK])
def test_a_new_adapter_changes_nothing_and_each_trained_part_does(make, t5):
    base, scale = t5.load(), {"lora_scale": 3.0}
    new = jax.device_get(quick_jit(lambda key: make(base, t5.arch, key))(jax.random.key(0)))
    expected = our_outputs(t5.arch, base)
    assert_close(our_outputs(t5.arch, overlay(base, new), **scale), expected, 1e-5)
    for path, leaf in flatten_dict(new).items():
        if not leaf.any() and leaf.ndim == 2:
            moved = jax.tree.map(np.copy, new)
            flatten_dict(moved)[path][::2] += 0.5
            assert np.abs(our_outputs(t5.arch, overlay(base, moved), **scale) - expected).max() > 1e-2, path


def test_merged_equals_unmerged(t5):
    params = overlay(t5.load(), trained_overlay(LORA, t5))
    merged = adapters.merge(params, 3.0)
    assert jax.tree.structure(merged) == jax.tree.structure(t5.shapes())
    assert_close(our_outputs(t5.arch, params, lora_scale=3.0), our_outputs(t5.arch, merged))


def test_a_bottleneck_follows_its_equation(t5):
    w = trained_overlay(BOTTLENECK, t5)["block_0"]["adapter"]
    x = np.random.RandomState(1).standard_normal((3, 32)).astype(np.float32) + 1
    normal = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * w["norm"]["weight"] + w["norm"][
        "bias"
    ]
    expected = x + np.maximum(normal @ w["narrow"]["weight"].T, 0) @ w["widen"]["weight"].T
    assert_close(quick_jit(Bottleneck(t5.arch, 6).apply)({"params": w}, x), expected)


def test_lora_covers_every_matrix_of_every_block_by_default(t5):
    blocks = {path: x for path, x in flatten_dict(t5.shapes(), sep="/").items() if "block_" in path}
    matrices = {path.removesuffix("weight") for path, x in blocks.items() if x.ndim == 2}
    assert set(flatten_dict(trained_overlay(LORA, t5), sep="/")) == {
        module + name for module in matrices for name in ("lora_a", "lora_b")
    }


def test_depth_and_targets_narrow_it(t5):
    narrow = trained_overlay(LORA, t5, depth=1, targets=("value",))
    assert {path[:-1] for path in flatten_dict(narrow)} == {
        ("block_1", "attention", "value"),
        ("block_1", "memory", "value"),
    }
    assert set(trained_overlay(BOTTLENECK, t5, depth=0)) == {"block_0", "block_1"}


def test_existing_bottlenecks_are_continued(t5):
    earlier = trained_overlay(BOTTLENECK, t5)
    params = overlay(t5.load(), earlier)
    assert_same_tree(BOTTLENECK(params, t5.arch, jax.random.key(1)), earlier)
    with pytest.raises(UserError, match="width 6 already"):
        BOTTLENECK(params, t5.arch, jax.random.key(1), width=8)


def test_factors_are_born_on_shards_that_match_their_matrix(t5):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    make = functools.partial(LORA, t5.shapes(), t5.arch, depth=1, targets=("up", "down"))
    with jax.set_mesh(sharding.make_mesh(data=2, fsdp=2, tensor=2)):
        mlp = overlay(t5.load(), sharding.create(make, jax.random.key(0)))["block_1"]["mlp"]
    for module in (mlp["up"], mlp["down"]):
        outputs, inputs = module["weight"].sharding.spec
        assert (module["lora_b"].sharding.spec[0], module["lora_a"].sharding.spec[1]) == (outputs, inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank is 0"),
        ({"targets": ("q_proj",)}, "q_proj.*'query'"),
        ({"targets": ()}, "no matrix"),
        ({"depth": 2}, "none of 2"),
    ],
)
def test_an_overlay_that_would_train_nothing_is_refused(options, message, t5):
    with pytest.raises(UserError, match=message):
        trained_overlay(LORA, t5, **options)
