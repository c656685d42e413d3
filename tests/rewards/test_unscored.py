"""A response that no reward scores leaves everything as if it had not been sampled."""

import jax
import numpy as np
import pytest
from support import Collected, assert_close, letters, lines, parts, train

from rlhf_jax import UserError
from rlhf_jax.arrays.batch import Experience, Sequences
from rlhf_jax.core.online import compute_advantages


def experience(group):
    """Two prompts, with the first `group` of four responses. The fourth is unscored."""
    rng = np.random.default_rng(0)
    responses = [[[5] * length for length in (3, 1, 4, 2)[:group]]] * 2
    logprobs, ref_logprobs, values = (rng.normal(-2, 0.3, (2, 4, 4)).astype("f")[:, :group] for _ in range(3))
    return Experience(
        Sequences.from_lists([[1], [2]], responses, prompt_length=1, response_length=4),
        scores=np.float32([[-1, -2, -3, 0], [-4, -9, -5, 0]])[:, :group],
        scored=np.tile(np.arange(group) < 3, (2, 1)),
        finished=np.ones((2, group), bool),
        token_scores=np.zeros((2, group, 4), "f"),
        logprobs=logprobs,
        ref_logprobs=ref_logprobs,
        values=values,
    )


def with_advantages(p, group):
    batch, carry, shared, of_algorithm = p.trainer.jit(compute_advantages)(experience(group), p.state.carry)
    return Collected(batch, carry, shared | of_algorithm, samples=[])


ADAPTIVE = {"kl": {"controller": "horizon", "target": 0.1, "horizon": 100}, "score.scale": "running"}


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ppo", "ppo.whiten_rewards": True, "score.center_groups": True, **ADAPTIVE},
        {"algorithm": "coati"},
        {"algorithm": "rloo", "rloo.normalize_advantages": True, **ADAPTIVE},
        {"algorithm": "rloo", "rloo.advantage_estimator": lambda x: x - x.mean(-1, keepdims=True)},
        {"algorithm": "grpo", "grpo": {"reduction": "grpo", "scale": "batch"}},
        {"algorithm": "grpo", "grpo": {"reduction": "dr_grpo"}},
    ],
    ids=lambda settings: settings["algorithm"],
)
def test_it_takes_no_part_in_any_statistic_or_loss(settings):
    with parts(**settings) as p:
        three, four = (with_advantages(p, group) for group in (3, 4))
        arrays = [
            [x.batch.advantages, *(t.weights(x.batch) for t in p.trainer.terms.values())]
            for x in (three, four)
        ]
    for expected, found in zip(*jax.device_get(arrays), strict=True):
        assert_close(found[:, :3], expected, 1e-5)
        assert not found[:, 3].any()
    assert_close(four.carry, three.carry, 1e-6)
    assert four.metrics.pop("unscored").mean() == 0.25 and not three.metrics.pop("unscored").any()
    assert_close(four.metrics, three.metrics, 1e-5)


def test_grpos_advantages_by_hand():
    with parts(algorithm="grpo") as p:
        np.testing.assert_allclose(with_advantages(p, 4).batch.advantages[0], [1, 0, -1, 0], atol=1e-3)


def test_a_run_reports_the_scored_alone(tmp_path, caplog):
    epochs = []

    def sparse(completions, trainer_state):
        epochs.append((trainer_state.epoch, trainer_state.num_train_epochs))
        return [None if i % 2 else -2.0 for i in range(len(completions))]

    def never(completions):
        return [None] * len(completions)

    result = train(tmp_path, {"rewards": sparse, "metrics": never})
    assert {(x["reward"], x["score"], x["unscored"]) for x in lines(tmp_path / "metrics.jsonl")} == {
        (-2, -2, 0.5)
    }
    assert result.summary["after"]["reward"] == -2 and lines(tmp_path / "samples.jsonl")[1]["reward"] is None
    assert "returned None for 4 completion" in caplog.text and "None for 8" not in caplog.text
    assert epochs[0] == (0, 1) and epochs[-1] == (pytest.approx(12 / 13), 1)


def test_a_run_that_never_gets_a_reward_stops_and_exports_nothing(tmp_path):
    with pytest.raises(UserError, match="every response of the first 3 step"):
        train(tmp_path, {"rewards": lambda completions: [None] * len(completions)})
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(("algorithm", "name"), [("ppo", "score"), ("dpo", "accuracy")])
def test_a_metric_does_not_replace_one_of_ours(tmp_path, algorithm, name):
    def metric(completions):
        return letters(completions)

    metric.__name__ = name
    with pytest.raises(UserError, match=f"`{name}`, a name that is taken"):
        train(tmp_path, {"metrics": metric}, algorithm=algorithm)
