"""NLPO's mask, from the sampler to the loss. Most tests stand for a defect of the original."""

import jax
import numpy as np
import pytest
from support import assert_close, assert_equal, grads_of, nudged, parts, small_config, updated

from rlhf_jax import UserError
from rlhf_jax.algorithms.nlpo import MaskSettings, allowed_tokens
from rlhf_jax.config.checks import check

EOS, SIZE = 256, 264
TOP_P = {"mask_type": "learned_top_p", "top_mask": 0.001, "min_tokens_to_keep": 5, "refresh_every": 2}
ONLY_EOS = {"algorithm": "nlpo", "generation.stop_tokens": ()}


def allowed(batch):
    return np.unpackbits(np.asarray(batch.sequences.allowed), axis=-1, count=SIZE) > 0


def whole_logits(p, overlay, batch):
    now = p.trainer.forward(p.frozen, p.state.trained | {"policy": overlay}, batch)
    return np.asarray(now.raw_logits(now.hidden()), np.float64) / p.config.generation.temperature


def best(logits, k):
    return (logits >= np.sort(logits)[..., -k, None]) | (np.arange(SIZE) == EOS)


@pytest.mark.parametrize("family", ["gpt2", pytest.param("t5", marks=pytest.mark.slow)])
def test_the_mask_comes_from_the_lagged_model_and_only_the_loss_is_renormalised(family):
    with parts(**ONLY_EOS, nlpo=TOP_P, model={"name": f"tiny-random:{family}"}) as p:
        policy, lagged = (nudged(p.state.trained["policy"], 0.1, seed) for seed in (0, 1))
        state = p.state.replace(trained=p.state.trained | {"policy": policy, "target": lagged})
        batch, _, metrics, _ = p.collect(state)
        own, theirs = (whole_logits(p, x, batch) for x in (policy, lagged))
        second = state.replace(step=state.step + 1)
        second_batch = p.collect(second).batch
        kept, refreshed = (updated(p, batch, x)[0].trained["target"] for x in (state, second))
    live, sets, tokens = (
        np.asarray(batch.mask),
        allowed(batch),
        np.asarray(batch.sequences.response)[..., None],
    )
    assert (sets == best(theirs, 5))[live].all() and (sets != best(own, 5))[live].any()
    assert np.take_along_axis(sets, tokens, -1)[live].all()

    raw = np.exp(own) / np.exp(own).sum(-1, keepdims=True)
    masked = raw * sets / np.maximum((raw * sets).sum(-1, keepdims=True), 1e-300)
    for ours, probs in ((batch.logprobs, masked), (batch.raw_logprobs, raw)):
        assert_close(np.asarray(ours)[live], np.log(np.take_along_axis(probs, tokens, -1)[..., 0][live]))
    entropy = -(masked * np.log(masked + 1e-300)).sum(-1)
    assert_close(metrics["entropy"], (entropy * live).sum(-1) / live.sum(-1))
    assert_close(metrics["kl"], ((batch.raw_logprobs - batch.ref_logprobs) * live).sum(-1))
    assert metrics["sampler_gap"] < 1e-4

    # The second rollout still uses the old mask model, and is followed by the refresh.
    assert_equal(second_batch.sequences.allowed, batch.sequences.allowed)
    assert_equal((kept, refreshed), (lagged, policy))


@pytest.mark.slow
def test_the_samplers_filters_join_the_mask_and_training_keeps_it(caplog):
    settings = {"generation": {"top_k": 3, "min_new_tokens": 2}, "nlpo": {"mask_type": "topk", "top_mask": 4}}
    with parts(**ONLY_EOS, **settings) as p:
        batch = p.collect().batch
        first = grads_of(p, p.state.trained, batch)[1]
        grads, far = grads_of(p, nudged(p.state.trained, 0.5), batch)
    assert (allowed(batch).sum(-1) == 3)[np.asarray(batch.mask)].all() and not allowed(batch)[
        ..., :2, EOS
    ].any()
    assert first["ratio"] == pytest.approx(1, abs=1e-5)
    assert "target" not in p.state.trained and "biased" not in caplog.text
    # By now the policy would rank other tokens first, but those that were drawn stay possible.
    assert far["approx_kl"] < 20 and all(np.isfinite(x).all() for x in jax.tree.leaves(grads))
    # The first KL is 0, although the masked policy is far from the reference.
    assert abs(batch.raw_logprobs - batch.ref_logprobs).max() < 1e-5 and batch.logprobs.min() > -3


def test_top_p_keeps_a_token_whose_betters_hold_exactly_p():
    logits = np.log([[0.125, 0.5, 0.25, 0.125]])
    half, less = MaskSettings("learned_top_p", 0.5, 1), MaskSettings("learned_top_p", 0.49, 0)
    assert allowed_tokens(logits, half).tolist() == [[False, True, True, False]]
    assert allowed_tokens(logits, less, special_ids=(3,)).tolist() == [[False, True, False, True]]
    for everything in (("learned_top_p", 1.0, 1), ("learned_top_k", -1), ("topk", 9)):
        assert allowed_tokens(logits, MaskSettings(*everything)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_mask": 0.9},
        {"top_mask": 0},
        {"mask_type": "learned_top_p"},
        {"mask_type": "topk", "top_mask": 2.5},
    ],
)
def test_a_size_that_does_not_fit_the_mask_type_is_refused(settings):
    with pytest.raises(UserError, match=r"nlpo\.top_mask is"):
        check(small_config("nlpo", nlpo=settings))
