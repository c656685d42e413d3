"""The fused attention kernels against plain attention: splash in interpret mode, and cuDNN's stand-in."""

import functools

import fake_cudnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_equal, grads_of, nudged, parts

from rlhf_jax import Policy, UserError
from rlhf_jax.arrays.packing import DecodeBatch, Packing
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.attention import flash, plain
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues, attend
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.rewards.embedding import EmbeddingReward


def in_tiles(query, kv, prompt_kv, metadata):
    """`tiled` on padded rows."""
    (batch, group, _, length, _), swap = query.shape, functools.partial(jnp.swapaxes, axis1=2, axis2=3)
    packing = Packing.of(jnp.ones((batch, group, length), bool), None)
    q, k, v = (swap(packing.pack(swap(x))) for x in (query, *kv))
    row = flash.as_one_row(metadata._replace(packing=packing))._replace(window=metadata.window)
    y = flash.tiled(q, KeyValues(k, v), prompt_kv, row)
    return swap(packing.unpack(swap(y)))


ON_CPU = {
    "splash": functools.partial(flash.splash, interpret=True),
    "tiled": in_tiles,
    "cudnn": flash.cudnn,
}
NAMES = [
    *ON_CPU,
    pytest.param("real cudnn", marks=pytest.mark.skipif(sharding.platform() != "gpu", reason="needs a GPU")),
]


@pytest.fixture
def precision(name, monkeypatch):
    """The dtype and the tolerance. cuDNN takes only bfloat16."""
    if name == "cudnn":
        fake_cudnn.install(monkeypatch)
    monkeypatch.setattr(flash, "TILE", 16)
    monkeypatch.setattr(plain, "PAGE", 5)
    return (np.float32, 1e-5) if name in ("splash", "tiled") else (jnp.bfloat16, 0.02)


def operands(group, length, prompt, dtype):
    random = np.random.default_rng(0)
    shapes = [(3, group, 4, length, 16), *[(3, group, 2, length, 16)] * 2, *[(3, 1, 2, prompt, 16)] * 2]
    return [random.normal(0, 0.7, shape).astype(dtype) for shape in shapes[: 5 if prompt else 3]]


def left_padded(width, shortest):
    return np.maximum(np.arange(width) - np.array([[0], [width - 5], [width - shortest]]), -1)


OTHER_SHAPES = [(1, 150, None), (3, 20, 7), (3, 20, 64), (1, 0, 60)]


@pytest.mark.parametrize(
    ("group", "prompt", "window"),
    [(4, 150, None), *(pytest.param(*x, marks=pytest.mark.slow) for x in OTHER_SHAPES)],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_plain_attention(name, precision, group, prompt, window):
    """The last prompt has one token, so it leaves no keys."""
    length = 40 if prompt else 140
    arrays = operands(group, length, prompt, precision[0])
    padded = left_padded(prompt or length, int(not prompt))
    slots, lengths = padded[:, -1:] + 1 + np.arange(length), np.resize([40, 1, 17, 33], (3, group))
    metadata = AttentionMetadata(padded, padded, window=window)
    if prompt:
        metadata = AttentionMetadata(slots, slots, padded, lengths=jnp.asarray(lengths), window=window)
    real = (np.arange(length) < lengths[..., None] if prompt else padded[:, None] >= 0)[:, :, None, :, None]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(fn):
        def run(q, k, v, *prompt_kv):
            return fn(q, KeyValues(k, v), KeyValues(*prompt_kv) if prompt_kv else None, metadata) * real

        y, back = jax.vjp(run, *arrays)
        return [x.astype(np.float32) for x in (y, *back(arrays[0]))]

    expected = with_gradients(attend)
    for actual, wanted in zip(with_gradients(ON_CPU.get(name, flash.cudnn)), expected, strict=True):
        assert_close(actual, wanted, precision[1])


def test_plain_attention_keeps_its_bfloat16_gradients_accurate_beside_an_attention_sink():
    q, k, v, keys, values = operands(4, 12, 20, np.float32)
    q, k, keys = 0.3 * q, 0.3 * k, 0.3 * keys
    q[..., 0], keys[:, :, :, 0, 0] = 2, 5  # the prompt's first token scores 10 more than the others
    arrays, padded = [x.astype(jnp.bfloat16) for x in (q, k, v, keys, values)], np.tile(np.arange(20), (3, 1))
    metadata = AttentionMetadata(slots := padded[:, :12] + 20, slots, padded)

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(dtype):
        q, k, v, *prompt_kv = (jnp.asarray(x, dtype) for x in arrays)
        back = jax.vjp(lambda q: attend(q, KeyValues(k, v), KeyValues(*prompt_kv), metadata, causal=True), q)[
            1
        ]
        return back(jnp.flip(q, -1))[0].astype(np.float32)

    exact = gradient(jnp.float32)
    assert np.linalg.norm(gradient(jnp.bfloat16) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize(("group", "slot", "window"), [(1, 0, None), (3, 11, 64), (3, 6, 9)])
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_decoding_step_matches_plain_attention(name, precision, group, slot, window):
    (q, *arrays), padded = operands(group, 12, 20, precision[0]), left_padded(20, 0)
    slots, query = padded[:, -1:] + 1 + np.arange(12), q[:, :, :, slot : slot + 1]
    kv, prompt = KeyValues(*arrays[:2]), KeyValues(*arrays[2:])
    rows = DecodeBatch.together(slot, (3, group))
    metadata = AttentionMetadata(slots[:, [slot]], slots, padded, decode_batch=rows, window=window)
    kernel = name.split()[-1]

    @jax.jit
    def both(query, kv, prompt):
        (laid_out,), layout = attention.for_decoding(kernel, [prompt], metadata)
        step = attention.DECODING_KERNELS[kernel]
        return step(query, kv, laid_out, layout), attend(query, kv, prompt, metadata)

    actual, expected = jax.device_get(both(query, kv, prompt))
    assert_close(actual.astype(np.float32), expected.astype(np.float32), precision[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sharded_step_is_the_same_through_a_kernel(name, precision, monkeypatch):
    """In float32, which the stand-in for cuDNN can take, so that the tolerance is tight."""
    monkeypatch.setitem(attention.KERNELS, "splash", ON_CPU["splash"])
    monkeypatch.setattr(flash, "TILE", 2)  # which prompts and responses both exceed
    monkeypatch.setattr(fake_cudnn.library, "check_layout", lambda *_, **__: None)
    monkeypatch.setattr("rlhf_jax.models.attention.choose", lambda wanted, *_: (wanted, ""))
    model = {"name": f"tiny-random:llama,intermediate_size={40 + len(name)}", "trained_blocks": None}
    settings = {"model": model, "mesh": {"data": 1, "fsdp": 2, "tensor": 2}}
    with parts(**settings, **{"model.attention": "plain"}) as p:
        trained, batch = nudged(p.state.trained), p.collect().batch
        expected = grads_of(p, trained, batch)[0]
    with parts(**settings, **{"model.attention": name}) as p:
        assert p.networks.roles["policy"].model.attention == name
        assert_close(grads_of(p, trained, batch)[0], expected)
        sampled = p.collect().batch
    assert_equal(sampled.sequences.response, batch.sequences.response)
    assert_close(sampled.logprobs, batch.logprobs)


@pytest.fixture
def gpu(monkeypatch):
    """This machine's CPU, taken for a GPU."""
    fake_cudnn.install(monkeypatch)
    device = jax.sharding.AbstractDevice(jax.devices()[0].device_kind, None, "gpu")
    monkeypatch.setattr(sharding, "device", lambda: device)
    monkeypatch.setattr(attention, "_trial", functools.cache(attention._trial.__wrapped__))


def test_a_kernel_that_fails_or_is_wrong_falls_back(gpu, monkeypatch):
    arch, t5 = (Pretrained(f"tiny-random:{name}").arch for name in ("llama", "t5"))
    assert "bfloat16" in attention.choose("auto", arch, jnp.float32)[1]
    assert "decoder-only" in attention.choose("auto", t5, jnp.bfloat16)[1]

    def chosen(kernel, wanted="auto"):
        attention._trial.cache_clear()
        monkeypatch.setitem(attention.KERNELS, "cudnn", kernel)
        return attention.choose(wanted, arch, jnp.bfloat16)

    assert chosen(flash.cudnn) == ("cudnn", "")
    wrong = functools.partial(attend, causal=False)
    assert chosen(wrong) == ("plain", "cudnn disagrees with plain attention here")
    assert "does not run here (division by zero" in chosen(lambda *_, **__: 1 / 0)[1]
    with pytest.raises(UserError, match=r"model\.attention is 'cudnn', but cudnn does not run here"):
        chosen(lambda *_, **__: 1 / 0, "cudnn")


def test_policies_and_reward_models_use_the_kernel(gpu, monkeypatch):
    monkeypatch.setattr(attention, "_trial", lambda *_: None)
    models = [
        role.model
        for role in Policy.from_pretrained("tiny-random:llama", dtype="bfloat16").networks.roles.values()
    ]
    models += [
        kind("tiny-random:llama", dtype=jnp.bfloat16).model for kind in (ClassifierReward, EmbeddingReward)
    ]
    assert {model.attention for model in models} == {"cudnn"}
