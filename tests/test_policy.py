import jax
import numpy as np
import pytest
from scipy import special, stats
from support import STOPS, nudged

from rlhf_jax import Policy, UserError
from rlhf_jax.core.roles import padded_prompts

QUERIES, KEY = ["ab", "a longer one"], jax.random.key(0)
close = np.testing.assert_allclose


@pytest.fixture(scope="module", params=["gpt2", "t5"])
def policy(request):
    """Its weights have moved away from the reference's."""
    policy = Policy.from_pretrained(f"tiny-random:{request.param}", temperature=0.8, stop_tokens=STOPS)
    policy.trained["policy"] = nudged(policy.frozen["base"], 0.2)
    return policy


@pytest.mark.parametrize("given", [0, 2])
def test_sample_and_eval_agree(policy, given):
    partial = np.arange(100, 100 + 6 * given).reshape(2, 3, given)
    samples = policy.sample(
        QUERIES, partial if given else None, responses_per_query=3, sample_len=6 - given, key=KEY
    )
    assert {x.shape for x in samples} == {(2, 3, 6 - given)} and 0 < samples.mask.mean() < 1
    assert ((samples.tokens == -1) == ~samples.mask).all()
    measured = policy.eval(QUERIES, np.concatenate([partial, samples.tokens], -1))
    assert (measured.mask[..., given:] == samples.mask).all()
    close(measured.values[..., given:], samples.values, atol=1e-4)
    close(measured.logprobs[..., given:], samples.logprobs, atol=1e-4)
    # A value is of the state before its token, so the first depends on the query alone.
    assert (
        np.ptp(measured.values[..., 0], axis=1).max() < 1e-5 < np.ptp(measured.values[..., 1], axis=1).min()
    )


def test_ragged_partial_responses_each_get_sample_len_new_tokens(policy):
    partial = [[[], [100], [101, 102]]] * 2
    samples = policy.sample(QUERIES, partial, sample_len=4, key=KEY)
    whole = [
        [p + t[t >= 0].tolist() for p, t in zip(*row, strict=True)]
        for row in zip(partial, samples.tokens, strict=True)
    ]
    measured = policy.eval(QUERIES, [[r + [-1] * (6 - len(r)) for r in row] for row in whole])
    for n in range(3):
        close(measured.logprobs[:, n, n : n + 4], samples.logprobs[:, n], atol=1e-4)


def test_eval_fn_and_the_next_token_distribution(policy):
    responses = np.array([[[50, 60, 70]], [[80, 90, -1]]])
    measured = policy.eval(QUERIES, responses, lambda outputs, inputs: (outputs, inputs), "mine")
    outputs, inputs = measured.eval_stats
    logprobs, mask = special.log_softmax(np.asarray(outputs["logits"]) / 0.8, -1), responses >= 0
    assert (
        inputs == "mine" and logprobs.shape == (2, 1, 3, 264) and (outputs["value"] == measured.values).all()
    )
    close(measured.logprobs, np.take_along_axis(logprobs, responses[..., None], -1)[..., 0] * mask, atol=1e-4)
    close(measured.entropy, stats.entropy(np.exp(logprobs), axis=-1) * mask, atol=1e-4)
    close(
        policy.next_token_logprobs(QUERIES, [[[50, 60]], [[]]]),
        [logprobs[0, :, 2], logprobs[1, :, 0]],
        atol=1e-4,
    )
    reference = Policy.from_pretrained(policy.networks.sources["base"].name, temperature=0.8)
    close(measured.ref_logprobs, reference.eval(QUERIES, responses).logprobs, atol=1e-4)
    assert np.abs(measured.ref_logprobs - measured.logprobs).max() > 0.1


def test_texts_ids_and_padded_arrays_are_the_same_queries(policy):
    ids = [policy.tokenizer.encode(query) for query in QUERIES]
    generated = policy.generate(QUERIES, responses_per_prompt=3, max_new_tokens=6, key=KEY)
    for queries in (ids, np.array([[-1] * (20 - len(row)) + row for row in ids])):
        assert (policy.sample(queries, None, 3, 6, key=KEY).tokens == generated.tokens).all()
    said = [token for token in generated.tokens[1, 2] if token not in (-1, *STOPS)]
    assert generated.texts[1][2] == policy.tokenizer.decode(said, skip_special_tokens=True)
    assert (policy.sample(ids, None, 3, 6).tokens != policy.sample(ids, None, 3, 6).tokens).any()


@pytest.mark.slow
def test_a_long_query_is_sampled_apart_and_changes_no_other_result(policy, monkeypatch):
    queries, widths = ["ab", "long" * 100, "cde", "f"], []
    settings = {"responses_per_query": 2, "sample_len": 6, "key": KEY}
    monkeypatch.setattr(
        "rlhf_jax.policy.padded_prompts",
        lambda *args: widths.append((s := padded_prompts(*args)).prompt.shape) or s,
    )
    apart = policy.sample(queries, **settings)
    assert [rows for rows, width in widths[:-1] if width > 16] == [1]  # the last is for the values
    monkeypatch.setattr("rlhf_jax.policy.split_by_length", lambda lengths, call_cost: [np.arange(4)])
    for actual, expected in zip(apart, policy.sample(queries, **settings), strict=True):
        close(actual, expected, atol=1e-4)
    close(policy.eval(queries[2:], apart.tokens[2:]).values, apart.values[2:], atol=1e-4)


def test_similar_lengths_share_a_program(policy, caplog):
    policy.eval(QUERIES, [[[50, 60, 70]], [[80, 90]]])
    with jax.log_compiles():
        policy.eval(["abcd", "not so long"], [[[50, 60, 70, 80]], [[90]]])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(("side", "kept"), [("left", "r one"), ("right", "a lon")])
def test_generate_cuts_long_prompts_with_a_warning(policy, caplog, side, kept):
    limit, settings = (
        len(policy.tokenizer.encode(kept)),
        {"responses_per_prompt": 3, "max_new_tokens": 6, "key": KEY},
    )
    cut = policy.generate(QUERIES, max_prompt_length=limit, truncation_side=side, **settings)
    assert (cut.logprobs == policy.generate(["ab", kept], **settings).logprobs).all()
    assert "1 of 2 prompts were cut" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.sample(np.ones((1, 3), int)), "3 tokens long, but the task's query_length is 4"),
        (lambda p: p.sample(["abcde"]), "5 tokens long"),
        (lambda p: p.sample(["a"], sample_len=2), "response_length is 3"),
        (lambda p: p.sample(["a"], [[[1, 2, 3]]]), "nothing to sample"),
        (lambda p: p.sample(["a"], [[[1]]], responses_per_query=2), "of one size"),
        (lambda p: p.sample("a"), "Give a list"),
        (lambda p: p.sample([[-1]]), "Query 0 has no tokens"),
        (lambda p: p.sample(["a"], temprature=1), "no generation setting 'temprature'"),
        (lambda p: p.sample(["a"], temperature=-1), "temperature is -1"),
        (lambda p: p.sample(["a"], responses_per_query=3, beams=2), "2 beams cannot give 3"),
        (lambda p: p.eval(["a"], [[[1, 2]]]), "2 tokens long"),
        (lambda p: p.eval(["a"], [[[1, -1, 2]]]), "only come at the end"),
        (lambda p: p.eval(["a"], [[[1, 2, 264]]]), "ids below 264"),
        (lambda p: p.eval(["a"], [[1, 2, 3]]), r"\[batch, responses, length\]"),
        (lambda p: p.generate(["a"], max_new_tokens=600), "512 positions"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(UserError, match=message):
        call(Policy.from_pretrained("tiny-random:gpt2", query_length=4, response_length=3))
