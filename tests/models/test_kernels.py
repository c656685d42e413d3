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
from rlhf_jax.models import cached, cudnn, kernels, tiled
from rlhf_jax.models.attention import KeyValues, Span, attend
from rlhf_jax.models.positions import positions_of
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.neural import ClassifierReward, EmbeddingReward


def in_tiles(query, own, memory, span, window):
    """`tiled` on padded rows."""
    (batch, group, _, length, _), swap = query.shape, functools.partial(jnp.swapaxes, axis1=2, axis2=3)
    packing = Packing.of(jnp.ones((batch, group, length), bool), None)
    q, k, v = (swap(packing.pack(swap(x))) for x in (query, *own))
    y = tiled.tiled(q, KeyValues(k, v), memory, tiled.one_row(span._replace(packing=packing)), window)
    return swap(packing.unpack(swap(y)))


ON_CPU = {
    "splash": functools.partial(kernels.splash, interpret=True),
    "tiled": in_tiles,
    "cudnn": cudnn.cudnn,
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
    monkeypatch.setattr(tiled, "TILE", 16)
    monkeypatch.setattr(cached, "PAGE", 5)
    return (np.float32, 1e-5) if name in ("splash", "tiled") else (jnp.bfloat16, 0.02)


def operands(group, length, prompt, dtype):
    random = np.random.default_rng(0)
    shapes = [(3, group, 4, length, 16), *[(3, group, 2, length, 16)] * 2, *[(3, 1, 2, prompt, 16)] * 2]
    return [random.normal(0, 0.7, shape).astype(dtype) for shape in shapes[: 5 if prompt else 3]]


def left_padded(width, shortest):
    return positions_of(np.arange(width) >= np.array([[0], [width - 5], [width - shortest]]))


OTHER_SHAPES = [(1, 150, None), (3, 20, 7), (3, 20, 64), (1, 0, 60)]


@pytest.mark.parametrize(
    ("group", "prompt", "window"),
    [(4, 150, None), *(pytest.param(*x, marks=pytest.mark.slow) for x in OTHER_SHAPES)],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_plain_attention(name, precision, group, prompt, window):
    """The last prompt has one token, so it leaves no keys."""
    length = 40 if prompt else 140
    arrays, padded = (
        operands(group, length, prompt, precision[0]),
        left_padded(prompt or length, int(not prompt)),
    )
    slots, lengths = padded[:, -1:] + 1 + np.arange(length), np.resize([40, 1, 17, 33], (3, group))
    span = Span(slots, slots, padded, lengths=jnp.asarray(lengths)) if prompt else Span(padded, padded)
    real = (np.arange(length) < lengths[..., None] if prompt else padded[:, None] >= 0)[:, :, None, :, None]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(fn):
        def run(q, k, v, *memory):
            return fn(q, KeyValues(k, v), KeyValues(*memory) if memory else None, span, window=window) * real

        y, back = jax.vjp(run, *arrays)
        return [x.astype(np.float32) for x in (y, *back(arrays[0]))]

    expected = with_gradients(functools.partial(attend, causal=True))
    for found, wanted in zip(with_gradients(ON_CPU.get(name, cudnn.cudnn)), expected, strict=True):
        assert_close(found, wanted, precision[1])


def test_plain_attention_keeps_its_bfloat16_gradients_accurate_beside_an_attention_sink():
    q, k, v, keys, values = operands(4, 12, 20, np.float32)
    q, k, keys = 0.3 * q, 0.3 * k, 0.3 * keys
    q[..., 0], keys[:, :, :, 0, 0] = 2, 5  # the prompt's first token scores 10 more than the others
    arrays, padded = [x.astype(jnp.bfloat16) for x in (q, k, v, keys, values)], np.tile(np.arange(20), (3, 1))
    span = Span(slots := padded[:, :12] + 20, slots, padded)

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(dtype):
        q, k, v, *memory = (jnp.asarray(x, dtype) for x in arrays)
        back = jax.vjp(lambda q: attend(q, KeyValues(k, v), KeyValues(*memory), span, causal=True), q)[1]
        return back(jnp.flip(q, -1))[0].astype(np.float32)

    exact = gradient(jnp.float32)
    assert np.linalg.norm(gradient(jnp.bfloat16) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize(("group", "slot", "window"), [(1, 0, None), (4, 6, None), (3, 11, 64), (3, 6, 9)])
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_decoding_step_matches_plain_attention(name, precision, group, slot, window):
    (q, *arrays), padded = operands(group, 12, 20, precision[0]), left_padded(20, 0)
    slots, query = padded[:, -1:] + 1 + np.arange(12), q[:, :, :, slot : slot + 1]
    own, prompt, span = (
        KeyValues(*arrays[:2]),
        KeyValues(*arrays[2:]),
        Span(slots[:, [slot]], slots, padded, rows=DecodeBatch.together(slot, (3, group))),
    )
    expected = attend(query, own, prompt, span, causal=True, window=window)
    flipped = KeyValues(*(x[:, :, :, ::-1] for x in prompt)), span._replace(memory=padded[:, ::-1])
    found = jax.jit(lambda *x: kernels.DECODING_KERNELS[name.split()[-1]](*x, window))(query, own, *flipped)
    assert_close(found.astype(np.float32), expected.astype(np.float32), precision[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sharded_step_is_the_same_through_a_kernel(name, precision, monkeypatch):
    """In float32, which the stand-in for cuDNN can take, so that the tolerance is tight."""
    monkeypatch.setitem(kernels.KERNELS, "splash", ON_CPU["splash"])
    monkeypatch.setattr(tiled, "TILE", 2)  # which prompts and responses both exceed
    monkeypatch.setattr(fake_cudnn.library, "check_layout", lambda *_, **__: None)
    monkeypatch.setattr("rlhf_jax.models.transformer.choose", lambda wanted, *_: (wanted, ""))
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
    monkeypatch.setattr(kernels, "_trial", functools.cache(kernels._trial.__wrapped__))


def test_a_kernel_that_fails_or_is_wrong_falls_back(gpu, monkeypatch):
    arch, t5 = (Pretrained(f"tiny-random:{name}").arch for name in ("llama", "t5"))
    assert "bfloat16" in kernels.choose("auto", arch, jnp.float32)[1]
    assert "decoder-only" in kernels.choose("auto", t5, jnp.bfloat16)[1]

    def chosen(kernel, wanted="auto"):
        kernels._trial.cache_clear()
        monkeypatch.setitem(kernels.KERNELS, "cudnn", kernel)
        return kernels.choose(wanted, arch, jnp.bfloat16)

    assert chosen(cudnn.cudnn) == ("cudnn", "")
    wrong = functools.partial(attend, causal=False)
    assert chosen(wrong) == ("plain", "cudnn disagrees with plain attention here")
    assert "does not run here (division by zero" in chosen(lambda *_, **__: 1 / 0)[1]
    with pytest.raises(UserError, match=r"model\.attention is 'cudnn', but cudnn does not run here"):
        chosen(lambda *_, **__: 1 / 0, "cudnn")


def test_policies_and_reward_models_use_the_kernel(gpu, monkeypatch):
    monkeypatch.setattr(kernels, "_trial", lambda *_: None)
    models = [
        role.model
        for role in Policy.from_pretrained("tiny-random:llama", dtype="bfloat16").networks.roles.values()
    ]
    models += [
        kind("tiny-random:llama", dtype=jnp.bfloat16).model for kind in (ClassifierReward, EmbeddingReward)
    ]
    assert {model.attention for model in models} == {"cudnn"}
