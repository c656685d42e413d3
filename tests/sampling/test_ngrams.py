"""`no_repeat_ngram_size` against the rule in plain Python."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import nudged
from test_sampling import KEY, decoded, responses, run

from rlhf_jax import Policy, UserError
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.cache import Cache
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.sampling.beams import search
from rlhf_jax.sampling.decode import Decoder, row_keys
from rlhf_jax.sampling.rules import FORBIDDEN, Sampling, repeated_ngrams

NO_CACHE = Cache([], [], None)


def banned(tokens, n):
    grams = [tokens[i : i + n] for i in range(len(tokens) - n + 1)]
    return {gram[-1] for gram in grams if gram[:-1] == tokens[len(tokens) - n + 1 :]}


def obeys(before, response, n):
    return all(token not in banned(before + response[:i], n) for i, token in enumerate(response))


def constant(logits, context, group, **fields):
    """A decoder whose logits never change."""

    def step(state, tokens, rows):
        return jnp.broadcast_to(jnp.asarray(logits), (*tokens.shape, len(logits))), state

    return Decoder(step, NO_CACHE, jnp.zeros((1, group), jnp.int32), context=jnp.array([context]), **fields)


@pytest.mark.parametrize("n", [1, 2, 3, 6, 7])
def test_the_banned_tokens_of_every_short_history(n):
    rows = [list(x) for size in range(7) for x in itertools.product(range(3), repeat=size)]
    found = np.asarray(repeated_ngrams(jnp.array([[-1] * (6 - len(x)) + x for x in rows]), n, 4))
    assert [set(np.flatnonzero(x)) for x in found] == [banned(x, n) for x in rows]


def test_samples_are_renormalised_over_the_rest_before_top_k():
    logits, sampling = np.array([3.0, 2, 1, 0, -1, -2]), Sampling(6, top_k=2, no_repeat_ngram_size=2)
    start, keys = Sequences.from_lists([[1]], [[[], [0, 0]] * 10]), row_keys(KEY, jnp.arange(1), 20)
    sampled, _ = decoded(constant(logits, [-1, 0, 1, 0], 20), start, keys, sampling)
    for i, response in enumerate(responses(sampled)[0]):
        for t in range(2 * (i % 2), 6):
            left = sorted({*range(6)} - banned([0, 1, 0, *response[:t]], 2))[:2]
            expected = special.log_softmax(logits[left])[left.index(response[t])]
            assert sampled.logprobs[0, i, t] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1, 5])
@pytest.mark.parametrize("rule", ["minimum length", "logits", "allow"])
def test_the_ban_is_lifted_when_other_rules_leave_only_repeats(rule, temperature):
    settings = {"stop_tokens": (2,), "min_new_tokens": 6} if rule == "minimum length" else {}
    sampling = Sampling(6, temperature=temperature, no_repeat_ngram_size=1, **settings)
    allow = (lambda *_: jnp.arange(3) < 2) if rule == "allow" else None
    decoder = constant([0, 200, FORBIDDEN if rule == "logits" else 400.0], [-1], 1, allow=allow)
    sampled, _ = decoded(decoder, Sequences.from_lists([[1]], [[[]]]), KEY[None, None], sampling)
    assert responses(sampled) == [[[1, 0, 1, 1, 1, 1]]]


def test_wide_beams_find_the_best_sequences_without_a_repeat():
    table = special.log_softmax(np.random.default_rng(0).normal(size=(4, 4)) * 2, -1)

    def step(cache, tokens, batch):
        return jnp.asarray(table)[batch.slots], cache

    decoder = Decoder(step, NO_CACHE, jnp.zeros((1, 64), jnp.int32), context=jnp.array([[-1, 2, 2, 0]]))
    start, sampling = Sequences.from_lists([[1]], [[[]] * 8]), Sampling(4, beams=64, no_repeat_ngram_size=2)
    ranked = sorted(map(list, itertools.product(range(4), repeat=4)), key=lambda x: -table[range(4), x].sum())
    best = [x for x in ranked if obeys([2, 2, 0], x, 2)][:8]
    assert responses(search(decoder, start, sampling)) == [best] != [ranked[:8]]


def test_beams_go_on_when_every_token_is_banned():
    start, sampling = Sequences.from_lists([[1]], [[[]]]), Sampling(4, beams=2, no_repeat_ngram_size=1)
    found = search(constant([0.0, 1.0], [1], 2), start, sampling)
    assert responses(found) == [[[0, 1, 1, 1]]]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_only_the_decoders_own_tokens_count_and_padding_does_not(family):
    source = Pretrained(f"tiny-random:{family}")
    network, prompts = Transformer(source.arch), [[1, 2], [3, 4, 5, 1, 2]]
    settings = {"temperature": 0, "no_repeat_ngram_size": 1, "tokenless": (range(8, source.arch.vocab_size),)}
    model = network, nudged(source.load())
    found = responses(run(model, prompts, [[[], [6]]] * 2, Sampling(7, **settings)))
    for prompt, group in zip(prompts, found, strict=True):
        before = {int(network._first_token(jnp.array([prompt]))[0, 0])} if family == "t5" else {*prompt}
        left = {*range(8)} - before
        assert all(len(left & {*x[: len(left)]}) == min(len(left), 7) for x in group)


def test_it_is_a_filter_and_costs_nothing_when_off():
    assert Sampling(no_repeat_ngram_size=3).filtered and not Sampling().filtered
    assert not jax.tree.leaves(Sampling().begin((1, 1), None, jnp.zeros((1, 5), jnp.int32)))


def test_a_policy_takes_the_setting():
    policy = Policy.from_pretrained("tiny-random:gpt2", temperature=0, max_new_tokens=12, min_new_tokens=12)
    for n in (0, 2):
        tokens = policy.generate([[5, 5]], no_repeat_ngram_size=n).tokens[0, 0].tolist()
        assert obeys([5, 5], tokens, 2) == bool(n)
    with pytest.raises(UserError, match="no_repeat_ngram_size is -1"):
        policy.generate([[5]], no_repeat_ngram_size=-1)
