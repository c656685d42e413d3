"""The attention kernels against plain attention: Pallas's in interpret mode, and cuDNN's with a stand-in."""

import dataclasses
import functools

import fake_cudnn
import interpreted_splash
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu
from support import assert_close, assert_equal, grads_of, nudged, parts

from rlhf_jax import Policy, UserError
from rlhf_jax import functional as F
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.packing import DecodeBatch, Packing
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.attention import cudnn, paged, plain, splash, tiled, trial
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues, attend
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.rewards.embedding import EmbeddingReward

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def in_tiles(query, kv, prompt_kv, metadata):
    """The tiled kernel on padded rows."""
    (batch, group, _, length, _), swap = query.shape, functools.partial(jnp.swapaxes, axis1=2, axis2=3)
    packing = Packing.of(jnp.ones((batch, group, length), bool), None)
    q, k, v = (swap(packing.pack(swap(x))) for x in (query, *kv))
    row = tiled.as_one_row(metadata.replace(packing=packing))
    y = tiled.attend(q, KeyValues(k, v), prompt_kv, row.replace(window=metadata.window, cap=metadata.cap))
    return swap(packing.unpack(swap(y)))


ON_CPU = {
    "splash": interpreted_splash.attend,
    "tiled": in_tiles,
    "cudnn": attention.KERNELS["cudnn"],
    "sdpa": attention.KERNELS["sdpa"],
}
NEEDS_GPU = pytest.mark.skipif(sharding.platform() != "gpu", reason="needs a GPU")
NAMES = [*ON_CPU, *(pytest.param(f"real {name}", marks=NEEDS_GPU) for name in ("cudnn", "sdpa"))]


@pytest.fixture
def precision(name, monkeypatch):
    """The dtype and the tolerance. cuDNN does not take float32."""
    if name in ("cudnn", "sdpa"):
        fake_cudnn.install(monkeypatch)
    monkeypatch.setattr(tiled, "TILE", 16)
    monkeypatch.setattr(plain, "PAGE", 5)
    monkeypatch.setattr(splash, "MAX_BLOCK", 128)
    return (np.float32, 1e-5) if name in ("splash", "tiled") else (jnp.bfloat16, 0.02)


def operands(group, length, prompt, dtype):
    random = np.random.default_rng(0)
    shapes = [(3, group, 4, length, 16), *[(3, group, 2, length, 16)] * 2, *[(3, 1, 2, prompt, 16)] * 2]
    return [random.normal(0, 0.7, shape).astype(dtype) for shape in shapes[: 5 if prompt else 3]]


def left_padded(width, shortest):
    return np.maximum(np.arange(width) - np.array([[0], [width - 5], [width - shortest]]), -1)


def with_gradients(kernel, arrays, window=None, cap=None):
    """The kernel's output at real tokens, and its gradients. The last prompt has one token, so no keys."""
    (_, group, _, length, _), prompt = arrays[0].shape, arrays[-1].shape[3] * (len(arrays) > 3)
    padded = left_padded(prompt or length, int(not prompt))
    slots, lengths = padded[:, -1:] + 1 + np.arange(length), np.resize([length, 1, 17, 33], (3, group))
    metadata = AttentionMetadata(padded, padded)
    if prompt:
        metadata = AttentionMetadata(slots, slots, padded, lengths=jnp.asarray(lengths))
    metadata = metadata.replace(window=window, cap=cap)
    real = (np.arange(length) < lengths[..., None] if prompt else padded[:, None] >= 0)[:, :, None, :, None]

    def run(q, k, v, *prompt_kv):
        return kernel(q, KeyValues(k, v), KeyValues(*prompt_kv) if prompt_kv else None, metadata) * real

    @jax.jit
    def both(arrays):
        y, back = jax.vjp(run, *arrays)
        return [x.astype(np.float32) for x in (y, *back(jnp.tanh(arrays[0])))]

    return both(arrays)


def assert_each_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b, tolerance)


@pytest.mark.parametrize(
    ("group", "length", "prompt", "window"),
    [
        (4, 40, 150, None),
        slow(1, 40, 150, None),
        slow(3, 40, 20, 64),
        slow(3, 150, 300, 7),
        slow(1, 300, 0, 60),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_matches_plain_attention(name, precision, group, length, prompt, window):
    arrays, kernel = operands(group, length, prompt, precision[0]), ON_CPU[name.split()[-1]]
    assert_each_close(*(with_gradients(x, arrays, window) for x in (kernel, attend)), precision[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["splash", "tiled"])
def test_a_kernel_caps_the_scores(name, precision):
    arrays = operands(2, 40, 20, precision[0])
    assert_each_close(*(with_gradients(x, arrays, cap=1.5) for x in (ON_CPU[name], attend)), precision[1])


@pytest.mark.parametrize("name", ["tiled", slow("plain"), slow("cudnn"), slow("sdpa")])
def test_float16_matches_float32_where_the_scores_exceed_its_range(name, precision):
    arrays = operands(2, 40, 20, np.float16)
    arrays[0][..., 0], arrays[1][..., 0], arrays[3][..., 0] = 1024, 64, 64  # adds 65,536 to every score
    actual = with_gradients(ON_CPU.get(name, attend), arrays)
    expected = with_gradients(attend, [x.astype(np.float32) for x in arrays])
    # In the first feature, the queries' gradient is a sum of large terms that cancel.
    assert all(np.isfinite(x).all() for x in actual)
    assert_each_close(*([x[..., 1:] for x in xs] for xs in (actual, expected)), 0.02)


def test_plain_attention_keeps_its_bfloat16_gradients_accurate_beside_an_attention_sink():
    q, k, v, keys, values = operands(4, 12, 20, np.float32)
    q, k, keys = 0.3 * q, 0.3 * k, 0.3 * keys
    q[..., 0], keys[:, :, :, 0, 0] = 2, 5  # the prompt's first token scores 10 more than the others
    arrays, padded = [x.astype(jnp.bfloat16) for x in (q, k, v, keys, values)], np.tile(np.arange(20), (3, 1))
    metadata = AttentionMetadata(slots := padded[:, :12] + 20, slots, padded)

    @functools.partial(jax.jit, static_argnums=0)
    def gradient(dtype):
        q, k, v, *prompt_kv = (jnp.asarray(x, dtype) for x in arrays)
        _, back = jax.vjp(lambda q: attend(q, KeyValues(k, v), KeyValues(*prompt_kv), metadata), q)
        return back(jnp.flip(q, -1))[0].astype(np.float32)

    exact = gradient(jnp.float32)
    assert np.linalg.norm(gradient(jnp.bfloat16) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize(("group", "slot", "window"), [(1, 0, None), (3, 11, 64), (3, 6, 9)])
@pytest.mark.parametrize("name", [slow("splash"), "tiled", "cudnn", NAMES[-2]])
def test_a_decoding_step_matches_plain_attention(name, precision, group, slot, window, monkeypatch):
    monkeypatch.setattr(paged, "MIN_PAGE", 4)
    dtype, tolerance = (jnp.bfloat16, 0.02) if name == "splash" else precision
    (q, *arrays), padded = operands(group, 12, 20, dtype), left_padded(20, 0)
    slots, query = padded[:, -1:] + 1 + np.arange(12), q[:, :, :, slot : slot + 1]
    kv, prompt = KeyValues(*arrays[:2]), KeyValues(*arrays[2:])
    rows = DecodeBatch.together(slot, (3, group))
    metadata = AttentionMetadata(slots[:, [slot]], slots, padded, decode_batch=rows, window=window)
    kernel = name.split()[-1]

    @jax.jit
    def both(query, kv, prompt):
        (laid_out,), layout = attention.for_decoding(kernel, [prompt], metadata)
        step = attention.decoding_kernel(kernel)
        return step(query, kv, laid_out, layout), attend(query, kv, prompt, metadata)

    with tpu.force_tpu_interpret_mode():
        actual, expected = jax.device_get(both(query, kv, prompt))
    assert_close(actual.astype(np.float32), expected.astype(np.float32), tolerance)


@pytest.mark.slow
def test_the_trainer_agrees_with_the_tpus_paged_decoding(monkeypatch):
    """With capped scores, responses that stop early, and a limit that is no multiple of the page size."""
    monkeypatch.setitem(attention.KERNELS, "splash", attend)
    monkeypatch.setattr(paged, "MIN_PAGE", 4)
    launches, read = [], paged._read_cache
    monkeypatch.setattr(paged, "_read_cache", lambda *x, **cap: launches.append(cap) or read(*x, **cap))
    model, params = F.load("tiny-random:gemma2")
    model = dataclasses.replace(model, arch=dataclasses.replace(model.arch, attention_cap=0.5))
    params = jax.tree.map(lambda x: 5 * x if x.ndim > 1 else x, params)  # so that attention is far from even
    prompts = Sequences.from_lists([[3, 4, 5, 6], [7]], [[[], []]] * 2)
    rules = F.Sampling(10, stop_tokens=tuple(range(30)))
    with tpu.force_tpu_interpret_mode():
        on_tpu = dataclasses.replace(model, attention="splash")
        sampled = jax.device_get(F.sample(on_tpu, params, prompts, jax.random.key(0), rules))
    lengths = sampled.sequences.response_mask.sum(-1)
    assert launches and lengths.min() < lengths.max() == 10
    assert_close(sampled.logprobs, F.logprobs(model, params, sampled.sequences), 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sharded_step_is_the_same_through_a_kernel(name, precision, monkeypatch):
    """In float32, which the stand-in for cuDNN can take, so that the tolerance is tight."""
    monkeypatch.setitem(attention.KERNELS, "splash", ON_CPU["splash"])
    monkeypatch.setattr(tiled, "TILE", 2)  # which prompts and responses both exceed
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
def pretend(monkeypatch):
    """Takes this machine's CPU for a device of another platform, in the choice of a kernel."""
    fake_cudnn.install(monkeypatch)
    monkeypatch.setattr(trial, "_failure", functools.cache(trial._failure.__wrapped__))
    monkeypatch.setattr(trial, "PROMPT", 30)
    monkeypatch.setattr(trial, "RESPONSE", 12)

    def to_be(platform):
        device = jax.sharding.AbstractDevice(jax.devices()[0].device_kind, None, platform)
        monkeypatch.setattr(sharding, "device", lambda: device)

    return to_be


def arch_of(name):
    return Pretrained(f"tiny-random:{name}").arch


@pytest.mark.parametrize(
    ("platform", "name", "dtype", "kernel", "reason"),
    [
        ("gpu", "llama", jnp.float32, "tiled", "cuDNN needs model.dtype"),
        ("gpu", "gemma2", jnp.bfloat16, "tiled", "cannot cap"),
        ("gpu", "llama,head_dim=512", jnp.bfloat16, "tiled", "sdpa does not run here (The head dim must be"),
        ("gpu", "gpt_oss", jnp.bfloat16, "tiled", "no attention sinks"),
        ("tpu", "gpt_oss", jnp.bfloat16, "tiled", "no attention sinks"),
        ("gpu", "gemma4_text,global_head_dim=512", jnp.bfloat16, "tiled", "The head dim must be"),
        ("gpu", "t5", jnp.bfloat16, "tiled", "decoder-only"),
        ("tpu", "llama", jnp.float32, "tiled", "splash needs model.dtype"),
        ("tpu", "llama", jnp.float16, "tiled", "splash needs model.dtype"),
        ("cpu", "t5", jnp.float32, "plain", "decoder-only"),
    ],
)
def test_a_model_without_a_fused_kernel_is_told_why(pretend, platform, name, dtype, kernel, reason):
    pretend(platform)
    chosen = attention.choose("auto", arch_of(name), dtype)
    assert chosen[0] == kernel and reason in chosen[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unknown_kernel_is_refused_with_the_choices(dtype):
    with pytest.raises(UserError, match=r"attention is 'flash'\. Choose one of: auto, plain"):
        F.load("tiny-random:llama", dtype=dtype, attention="flash")


@pytest.mark.slow
def test_a_kernel_that_fails_or_is_wrong_gives_way_to_the_next(pretend, monkeypatch):
    pretend("gpu")
    choose = functools.partial(attention.choose, arch=arch_of("llama"), dtype=jnp.float16)
    assert choose("auto") == ("cudnn", "")

    def wrong_for_one_response(query, *args):
        return cudnn.decode(query, *args) * query.shape[1] / 2

    monkeypatch.setitem(attention.DECODING_KERNELS, "cudnn", wrong_for_one_response)
    assert choose("auto") == ("cudnn+plain", "cudnn's decoding kernel disagrees with plain attention here")

    monkeypatch.setitem(attention.KERNELS, "cudnn", lambda *_: 1 / 0)
    assert choose("auto") == ("sdpa", "cudnn does not run here (division by zero)")
    with pytest.raises(UserError, match=r"model\.attention is 'cudnn', but cudnn does not run here"):
        choose("cudnn")

    def not_causal(query, kv, prompt_kv, metadata):
        return attend(query, kv, prompt_kv, metadata.replace(causal=False))

    monkeypatch.setitem(attention.KERNELS, "sdpa", not_causal)
    assert choose("auto") == (
        "tiled",
        "cudnn does not run here (division by zero); sdpa disagrees with plain attention here",
    )


@pytest.mark.slow
def test_the_trial_notices_a_fault_beyond_the_first_block():
    def forgetful(query, kv, prompt_kv, metadata):
        return attend(query, kv, prompt_kv, metadata.replace(window=512))

    assert "disagrees" in trial.failure(forgetful, arch_of("llama"), jnp.float32, decoding=False)


def test_policies_and_reward_models_use_the_kernel(pretend, monkeypatch):
    pretend("gpu")
    monkeypatch.setattr(trial, "_failure", lambda *_: None)
    models = [
        role.model
        for role in Policy.from_pretrained("tiny-random:llama", dtype="bfloat16").networks.roles.values()
    ]
    models += [
        kind("tiny-random:llama", dtype=jnp.bfloat16).model for kind in (ClassifierReward, EmbeddingReward)
    ]
    assert {model.attention for model in models} == {"cudnn"}
