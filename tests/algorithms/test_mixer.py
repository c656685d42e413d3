"""MIXER's forced count, loss split and schedule, against values worked out by hand."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PROMPTS, assert_equal, grads_of, nudged, parts, small_config, timeless_metrics, train

from rlhf_jax import Algorithm, UserError, evaluate
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import mixer, ppo
from rlhf_jax.arrays.batch import Experience, Sequences
from rlhf_jax.core.roles import Roles
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.core.update import loss

# A letter is a token, and none of these is a stop token.
ROWS = [row | {"completion": ["wxyz", "q", "", "rst"][i % 4]} for i, row in enumerate(PROMPTS)]
MIXER = {"length": 3, "min_length": 1, "shrink_every": 4, "coef": 0.5}


def test_the_schedule():
    published = mixer.MixerSettings(3, min_length=1, shrink_by=1, shrink_every=12_000)
    updates = [0, 11_999, 12_000, 23_999, 24_000, 36_000, 10**7]
    assert [published.length_after(n) for n in updates] == [3, 3, 2, 2, 1, 1, 1]
    assert [mixer.MixerSettings(10, 0, 4, 2).length_after(n) for n in range(0, 8, 2)] == [10, 6, 2, 0]


def test_the_loss_is_one_mean_over_forced_and_chosen_tokens():
    live = np.array([[[1, 1, 1, 1]], [[1, 1, 0, 0]]], bool)
    forced = np.array([[[1, 1, 0, 0]], [[1, 0, 0, 0]]], bool)
    logprobs = jnp.array([[[-1.0, -2.0, -1.0, -1.0]], [[-3.0, -1.0, 0.0, 0.0]]])
    ratios = np.array([[[9, 9, 1.0, 1.5]], [[9, 0.9, 9, 9]]])
    batch = Experience(
        Sequences(None, None, None, live, live & ~forced),
        forced=forced,
        logprobs=logprobs - np.log(ratios),
        advantages=jnp.array([[[7.0, 7.0, 2.0, 1.0]], [[7.0, -1.0, 7.0, 7.0]]]),
    )
    now = types.SimpleNamespace(logprobs=logprobs, raw_logprobs=logprobs)
    terms = mixer.with_cloning({"policy": ppo.terms(ppo.PPOSettings())["policy"]}, coef=0.5)
    algorithm = Algorithm("mixed", lambda _: terms, data="demonstrations")
    trainer = Trainer(algorithm=algorithm, settings=None, roles=Roles({}, lambda *_: now))
    total, by_term = loss(trainer, now, batch, {name: x.weights(batch) for name, x in terms.items()})
    metrics = by_term["mixer"] | by_term["policy"] | by_term["unmixed_policy_loss"]
    # Cross-entropy 1 + 2 + 3; surrogates -2, -1.2 (clipped) and 0.9; six tokens.
    assert total == pytest.approx((0.5 * 6 - 2.3) / 6)
    assert (metrics["loss/mixer"], metrics["loss/policy"]) == pytest.approx((1, -2.3 / 6))
    assert metrics["clip_fraction"] == pytest.approx(1 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_exactly_k_tokens_are_forced_and_they_get_only_the_cross_entropy(algorithm):
    more = {"grpo": {"mask_unfinished": True}} if algorithm == "grpo" else {}
    with parts(ROWS, algorithm=algorithm, mixer=MIXER, **more) as p:
        state = p.state.replace(trained=nudged(p.state.trained))
        batch = jax.device_get(p.collect(state).batch)
        assert batch.forced.sum(-1).tolist() == [[3, 3], [1, 1], [0, 0], [3, 3]]
        said = [
            p.networks.source.tokenizer.decode(ids[on])
            for ids, on in zip(batch.sequences.response[:, 1], batch.forced[:, 1], strict=True)
        ]
        assert said == ["wxy", "q", "", "rst"]
        assert not (batch.mask & batch.forced).any()
        _, metrics = grads_of(p, state.trained, batch, microbatch_size=3)
        tokens = batch.forced.sum() + batch.mask.sum()
        assert metrics["loss/mixer"] == pytest.approx(-batch.logprobs[batch.forced].sum() / tokens, rel=1e-4)
        if algorithm == "ppo":
            later = [
                p.collect(state.replace(step=step)).batch.forced[:, 0].sum(-1).tolist() for step in (1, 2, 9)
            ]
            assert later == [[2, 1, 0, 2], [1, 1, 0, 1], [1, 1, 0, 1]]
            assert not batch.advantages[batch.forced].any() and not batch.value_mask[batch.forced].any()
            # The rewards add up to the score less the KL penalty, of the chosen tokens alone.
            kl = (batch.logprobs - batch.ref_logprobs) * batch.mask
            rewards, _ = ppo.token_rewards(batch, ppo.PPOSettings(), KLPenalty(0.5, lambda a, b: a - b))
            np.testing.assert_allclose(rewards.sum(-1), batch.scores - 0.5 * kl.sum(-1), atol=1e-5)


@pytest.mark.slow
def test_it_shrinks_without_recompiling_and_across_a_resume(tmp_path, caplog):
    data = {"train_data": ROWS, "validation_data": ROWS[:4]}
    settings = {"mixer": MIXER, "optimizer.schedule": "constant", "train.keep_checkpoints": 4}
    settings |= {"train.steps": 4, "train.checkpoint_every": 1}
    with jax.log_compiles():
        whole = train(tmp_path / "whole", data, **settings)
    # One sampler for training, and one for validation, which forces nothing.
    assert caplog.text.count("Compiling jit(sample)") == 2
    assert caplog.text.count("Compiling jit(_scan_minibatches)") == 1
    metrics = timeless_metrics(tmp_path / "whole")
    assert [row["mixer_length"] for row in metrics] == [3, 2, 1, 1]  # four updates a step
    resumed = train(tmp_path / "parts", data | {"start_from": f"{whole.workdir}@1"}, **settings)
    assert_equal(resumed.state, whole.state)
    assert timeless_metrics(tmp_path / "parts") == metrics
    plain = evaluate(small_config(), validation_data=ROWS[:4])
    assert whole.summary["before"] | {"step": 0} == pytest.approx(plain, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"algorithm": "nlpo"}, {"algorithm": "coati"}, {"generation.beams": 2}])
def test_the_prefix_is_learned_with_a_mask_a_sequence_loss_or_beams(tmp_path, more):
    rows = [row | {"completion": "xyz"} for row in PROMPTS]
    train(tmp_path, {"train_data": rows}, mixer={"length": 3}, **more, **{"train.steps": 8})
    metrics = timeless_metrics(tmp_path)
    assert metrics[-1]["loss/mixer"] < 0.9 * metrics[0]["loss/mixer"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"length": 6}, "below generation.max_new_tokens = 6"),
        ({"length": 2, "min_length": 3}, "at least mixer.min_length"),
        ({"length": 2}, "not every row of data.train has that column"),
        ({"length": 2, "column": "level"}, "needs a text in `level`"),
    ],
)
def test_mistakes(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, mixer=settings, evaluation={"before": False})
