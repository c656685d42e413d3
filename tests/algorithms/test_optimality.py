"""Each method ends where the mathematics says, on the task of `experiments/optimality.py`."""

import runpy
import types

import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

from rlhf_jax import advantages
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.kl_control import KLPenalty

pytestmark = pytest.mark.slow
task = types.SimpleNamespace(**runpy.run_path(ROOT / "experiments" / "optimality.py"))

MAX_LEFT = 0.02  # of the starting KL
MAX_KL = 0.01  # the stricter limit for a method that starts far from its target
MAX_VALUE_ERROR = 0.06


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return task.make_reference(tmp_path_factory.mktemp("optimality") / "reference")


def assert_reached(name, reference, policy):
    found = task.distance(name, reference, policy)
    assert found.left < MAX_LEFT and found.end < MAX_KL, found
    assert found.value_error is None or found.value_error < MAX_VALUE_ERROR, found


@pytest.mark.parametrize("name", ["ppo", "rloo", "dpo", "coati", "ilql"])
def test_a_method_reaches_its_target(reference, tmp_path, name):
    assert_reached(name, reference, task.train(name, reference, tmp_path).policy)


@pytest.mark.parametrize(("name", "other"), [("grpo", "grpo_per_response"), ("grpo_per_response", "grpo")])
def test_grpo_reaches_the_target_of_its_reduction(reference, tmp_path, name, other):
    policy = task.train(name, reference, tmp_path).policy
    assert_reached(name, reference, policy)
    assert task.distance(name, reference, policy).end < task.distance(other, reference, policy).end


def test_nlpo_samples_within_its_mask_and_reaches_the_optimum_there(reference, tmp_path):
    sampled = set()

    def reward(prompts, completion_ids, trainer_state, **_):
        if trainer_state.global_step < trainer_state.max_steps:  # validation has no mask
            sampled.update(zip(prompts, map(tuple, completion_ids), strict=True))
        return task.reward(prompts, completion_ids)

    policy = task.train("nlpo", reference, tmp_path, rewards=reward).policy
    assert_reached("nlpo", reference, policy)
    target = task.nlpo_target(reference.policy).policy
    assert sampled == {(task.PROMPTS[x], task.RESPONSES[y]) for x, y in np.argwhere(target)}

    # The true values depend on the probability outside the mask, so they are those of the trained policy.
    p, values = task.measure(policy)
    penalties = task.BETA * np.log(task.per_token(p) / task.per_token(reference.policy))
    returns = task.REWARD[..., None] - penalties[..., ::-1].cumsum(-1)[..., ::-1]
    assert np.average((values - returns) ** 2, weights=target[..., None] * task.LIVE) < MAX_VALUE_ERROR**2


def test_k3_in_the_reward_lets_the_policy_collapse(reference, tmp_path):
    policy = task.train("coati", reference, tmp_path, {"kl.estimator": "k3"}).policy
    assert task.measure(policy)[0].max(-1).min() > 0.95


def earlier(x):
    """Each slot gets the entry of the next."""
    return jnp.pad(x[..., 1:], ((0, 0), (0, 0), (0, 1)))


def later(x):
    return jnp.pad(x[..., :-1], ((0, 0), (0, 0), (1, 0)))


# Each has a method, a function, and what becomes of that function's result.
FAULTS = {
    "the KL's sign": ("rloo", KLPenalty, "per_token", jnp.negative),
    "the KL a token late": ("ppo", KLPenalty, "per_token", later),
    "the advantage's sign": ("rloo", advantages, "leave_one_out", jnp.negative),
    "the advantage a token early": ("ppo", advantages, "gae", lambda found: (earlier(found[0]), found[1])),
    "the mask a token short": ("rloo", Experience, "mask", earlier),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_misses_the_target(reference, tmp_path, monkeypatch, fault):
    name, owner, attribute, change = FAULTS[fault]
    right = getattr(owner, attribute)
    function = getattr(right, "fget", right)

    def wrong(*args, **keywords):
        return change(function(*args, **keywords))

    with monkeypatch.context() as patch:
        patch.setattr(owner, attribute, property(wrong) if isinstance(right, property) else wrong)
        policy = task.train(name, reference, tmp_path).policy
    assert task.distance(name, reference, policy).left > 2 * MAX_LEFT
