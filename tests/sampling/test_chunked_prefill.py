"""Tool results and long prompts are read in chunks, with the results of reading them token by token."""

import dataclasses
import functools
import re

import fake_cudnn
import interpreted_splash
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model_cases import case_checkpoint
from support import assert_close, assert_equal, nudged

from rlhf_jax import functional as F
from rlhf_jax.algorithms.nlpo import MaskSettings, TokenMask
from rlhf_jax.arrays.backlog import READ, Backlog
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.transformer import Transformer, shapes_of
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling import turns
from rlhf_jax.sampling.decode import ForcedTokens, LogitsProcessor, model_decoder
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import PolicyWeights, Sampler
from rlhf_jax.tools.plan import HloProgram, collectives

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(2, 16, n).tolist() for n in (19, 1)]
# The parts of the prompts that differ within a group, and each episode's two replies.
SUFFIXES = [[RANDOM.integers(2, 16, n).tolist() for n in pair] for pair in ((11, 0), (1, 9))]
REPLIES = [[RANDOM.integers(0, 16, n).tolist() for n in pair] for pair in ((29, 2), (1, 8), (3, 17), (16, 5))]
RULES = Sampling(70, stop_tokens=tuple(range(0, 16, 2)))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("rlhf_jax.models.cache.chunk_size", lambda: 8)
    monkeypatch.setattr("rlhf_jax.models.attention.plain.PAGE", 4)
    monkeypatch.setattr("rlhf_jax.models.attention.tiled.TILE", 4)


class Replies:
    def __init__(self):
        self.left, self.pending = [list(x) for x in REPLIES], {}

    def submit(self, number, ids, stopped):
        self.pending[number] = self.left[number].pop(0) if stopped and self.left[number] else None

    def answers(self):
        return self.pending


class TokenByToken(LogitsProcessor):
    """Wraps the cache without providing a `read` for it, as a user's processor may."""

    def decoder(self, model, params, request):
        inner = model_decoder(model, params, request)

        def step(cache, tokens, batch):
            logits, cache = inner.step(cache[0], tokens, batch)
            return logits, (cache,)

        return inner._replace(step=step, cache=(inner.cache,))


def load(folder, name, kernel="tiled"):
    source = Pretrained(case_checkpoint(folder, name))
    return Transformer(dataclasses.replace(source.arch, max_positions=None), attention=kernel), source.load()


def episodes(model, params, rules=RULES, processor=None, max_rows=4):
    start = jax.device_get(Sequences.from_lists(PROMPTS, SUFFIXES, prompt_length=30))
    sampler, policy = Sampler(model, rules, max_rows), PolicyWeights(params, processor)
    sampled = turns.sample_episodes(sampler, policy, start, np.arange(2), jax.random.key(0), Replies())
    forced = sampled.sequences.response_mask & ~sampled.sequences.action_mask
    assert forced.sum(-1).min() > 8 and forced.sum() > 90
    return sampled


def assert_scored_alike(model, params, sampled, tolerance=1e-4):
    """Compares the sampler's log-probs with those of one forward pass over the whole episodes."""
    expected = jax.jit(lambda x, s: F.logprobs(model, x, s))(params, sampled.sequences)
    assert_close(sampled.logprobs, expected * sampled.sequences.action_mask, tolerance)


@pytest.mark.parametrize(
    ("name", "kernel", "max_rows"),
    [
        ("gemma2", "tiled", 2),
        slow("qwen3_5", "plain", 2),
        slow("qwen3_moe", "tiled", 4),
        slow("gpt2", "plain", 4),
    ],
)
def test_the_trainer_agrees_with_episodes_that_were_read_in_chunks(tmp_path, name, kernel, max_rows):
    model, params = load(tmp_path, name, kernel)
    sampled = episodes(model.for_padded_prompts(), params, max_rows=max_rows)
    assert_scored_alike(dataclasses.replace(model, attention="plain"), params, sampled)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernel"), [("llama", "cudnn"), ("mistral", "cudnn"), ("gemma2", "splash")])
def test_fused_kernels_read_chunks(tmp_path, monkeypatch, name, kernel):
    fake_cudnn.install(monkeypatch)
    monkeypatch.setitem(attention.KERNELS, "splash", interpreted_splash.attend)
    model, params = load(tmp_path, name, "plain")
    dtype, tolerance = (jnp.bfloat16, 0.05) if kernel == "cudnn" else (jnp.float32, 1e-4)
    fused = dataclasses.replace(model, attention=kernel, dtype=dtype).for_padded_prompts()
    assert_scored_alike(model, params, episodes(fused, params), tolerance)


@pytest.mark.slow
def test_penalties_see_the_tokens_of_a_chunk_on_any_mesh(tmp_path):
    model, params = load(tmp_path, "llama")
    rules = dataclasses.replace(RULES, repetition_penalty=1.5, no_repeat_ngram_size=2)
    expected = episodes(model, params, rules, TokenByToken())
    with jax.set_mesh(F.make_mesh(data=2, tensor=2)):
        sampled = episodes(model.for_padded_prompts(), params, rules)
    assert_equal(sampled.sequences, expected.sequences)
    assert_close(sampled.logprobs, expected.logprobs)


@pytest.mark.slow
def test_nlpo_reads_chunks_into_both_of_its_caches(tmp_path):
    class Slow(TokenMask):
        reads_chunks = False

    model, params = load(tmp_path, "llama", "plain")
    fields = nudged(params, 0.2), MaskSettings(top_mask=6.0)
    sampled, expected = (episodes(model, params, processor=cls(*fields)) for cls in (TokenMask, Slow))
    assert_equal(sampled.sequences, expected.sequences)
    assert_close(sampled.logprobs, expected.logprobs)


def traced_turn(model, params):
    """Traces the program that reads replies and decodes, for 4 x 3 episodes with room for 77 tokens."""
    sampler, policy = Sampler(model, Sampling(77)), PolicyWeights(params)
    prompts, s = Sequences.blank(4, 30, 3, 0), Sequences.blank(4, 30, 3, 77)
    prefill = turns._prefill.trace(sampler, policy, prompts)
    forced = ForcedTokens(s.response, s.response_mask, s.response[..., 0])
    arrays = np.zeros((4, 3, 2), np.uint32), prefill.out_info, forced, s.response_mask[..., 0]
    return turns._advance.trace(sampler, "threefry2x32", policy, prompts, *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_chunk_neither_copies_the_cache_nor_sends_it_to_another_device(devices):
    with jax.set_mesh(F.make_mesh(data=devices)):
        model, params = F.load("tiny-random:llama")
        [loop] = HloProgram(traced_turn(model, params).lower().compile().as_text()).loops(READ)
    cache = re.compile(rf"\[(1,)?({4 // devices},3|{12 // devices}),\d+,77,{model.arch.head_dim}\]")
    operations = [x.operation for x in loop if cache.search(x.result)]
    assert operations and "copy" not in operations
    assert sum(x.bytes for x in collectives(loop)) < 16


@pytest.mark.slow
def test_chunks_lower_for_a_tpu_with_its_kernel():
    arch = Pretrained("tiny-random:llama,head_dim=64").arch
    with sharding.abstract_mesh((2, 1, 2), jax.sharding.AbstractDevice("TPU v5 lite", None, "tpu")):
        turn = traced_turn(Transformer(arch, jnp.bfloat16, attention="splash"), shapes_of(arch))
    assert "splash_mha_fwd" in turn.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("lengths", "chunks", "left"),
    [([2000] + [0] * 23, 8, 0), ([2000] + [20] * 23, 8, 20), ([500] * 24, 48, 0), ([20] * 24, 0, 20)],
)
def test_long_results_are_read_in_chunks_and_many_short_ones_in_steps(lengths, chunks, left):
    end = jnp.reshape(jnp.array(lengths), (4, 6))
    backlog = Backlog(jnp.zeros((4, 6, 2000), int), jnp.zeros_like(end), end)
    counts, start = backlog.read(lambda count, chunk: count + 1, jnp.zeros_like(end), size=256)
    assert (counts.sum(), (end - start).max()) == (chunks, left)
