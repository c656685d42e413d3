"""Values and gradients against those that the original implementations computed, in both precisions."""

import json
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlhf_jax import advantages, kl_control, logprobs, losses
from rlhf_jax.algorithms import ppo
from rlhf_jax.data.prompts import TooLong
from rlhf_jax.experience import Experience
from rlhf_jax.method import Method
from rlhf_jax.sequences import Sequences, pad, select
from rlhf_jax.tasks import tldr
from rlhf_jax.training.update import gradients

pytestmark = pytest.mark.vectors


def cases(name):
    found = json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())["cases"]
    assert found
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


@pytest.fixture(params=["float32", "float64"])
def check(request):
    """Compares every expected entry of a case, so that none can be left out."""

    def compare(actual, expected):
        for name, value in expected.items():
            tolerance = 1e-4 if request.param == "float32" else 1e-6 if name.endswith("clipfrac") else 1e-9
            np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)

    with jax.enable_x64(request.param == "float64"):
        yield compare


def arrays(case):
    return {name: jnp.asarray(x, bool if name == "mask" else float) for name, x in case["inputs"].items()}


@cases("ppo_gae_loss")
def test_gae_and_losses(case, check):
    h, x = case["hyperparameters"], arrays(case)
    mask = x["mask"]

    def total(now):
        raw, returns = advantages.gae(x["rewards"], x["old_values"], mask, gamma=h["gamma"], lam=h["lam"])
        white = advantages.whiten(raw, mask)
        policy = losses.ppo_policy_loss(now["logprobs"], x["old_logprobs"], white, mask, clip=h["cliprange"])
        value = losses.ppo_value_loss(
            now["values"], x["old_values"], returns, mask, clip=h["cliprange_value"]
        )
        names = "policy_loss", "policy_clipfrac", "value_loss", "value_clipfrac"
        out = {name: losses.masked_mean(y, mask) for name, y in zip(names, (*policy, *value), strict=True)}
        out["loss"] = out["policy_loss"] + h["vf_coef"] * out["value_loss"]
        out |= {"advantages": raw, "returns": returns, "advantages_whitened_masked": white}
        return out["loss"], out | {
            "advantages_whitened_unmasked": advantages.whiten(raw, jnp.ones_like(mask))
        }

    grads, actual = jax.jit(jax.grad(total, has_aux=True))({name: x[name] for name in case["gradients"]})
    check(actual, case["expected"])
    check(grads, case["gradients"])


@cases("ppo_trl_step")
def test_the_trainers_own_step(case, check):
    """Runs PPO's `estimate`, its terms and the accumulation, with the networks' outputs as the weights."""
    h, x = case["hyperparameters"], {name: y[:, None] for name, y in arrays(case).items()}
    mask, estimator = x["mask"], getattr(logprobs, h["kl_estimator"])
    settings = ppo.Settings(
        clip=h["cliprange"], value_clip=h["cliprange_value"], value_coef=h["vf_coef"], gamma=h["gamma"],
        lam=h["lam"], whiten_rewards=h["whiten_rewards"], extra_slot=True,
    )  # fmt: skip
    rows = jnp.arange(len(mask))[:, None]
    batch = Experience(
        Sequences(rows, rows >= 0, mask.astype(int), mask, mask),
        scores=x["scores"], token_scores=jnp.zeros(mask.shape), logprobs=x["old_logprobs"],
        ref_logprobs=x["ref_logprobs"], values=x["old_values"],
    )  # fmt: skip

    def forward(frozen, trained, batch):
        return types.SimpleNamespace(**{name: y[batch.sequences.prompt[:, 0]] for name, y in trained.items()})

    @jax.jit
    def step(batch):
        batch, rewards = ppo.estimate(batch, settings, estimator, h["kl_coef"])
        method = Method(None, None, forward, ppo.terms(settings))
        return batch, rewards, *gradients(method, {}, {name: x[name] for name in case["gradients"]}, batch, 2)

    batch, rewards, grads, metrics = step(batch)
    per_token = {
        "kl": select(mask, estimator(x["old_logprobs"], x["ref_logprobs"])),
        "rewards": rewards,
        "returns": batch.returns,
        "advantages_whitened_masked": batch.advantages,
    }
    means = {
        "loss": metrics["loss"],
        "policy_loss": metrics["loss/policy"],
        "value_loss": metrics["loss/value"],
    }
    check({name: y[:, 0] for name, y in per_token.items()} | means, case["expected"])
    check({name: y[:, 0] for name, y in grads.items()}, case["gradients"])


@cases("adaptive_kl")
def test_kl_controllers(case, check):
    h = case["hyperparameters"]
    penalty = kl_control.KLPenalty(controller=h["variant"], target=h["target"], horizon=h.get("horizon"))
    # Three live tokens and junk in the padding: `horizon` must read their sum, `fixed_gain` their mean.
    mask = jnp.broadcast_to(jnp.arange(4) < 3, (h.get("n_steps", 2) // 2, 2, 4))
    coefs = [jnp.asarray(h["init_kl_coef"])]
    for kl in case["inputs"]["kl"]:
        tokens = jnp.where(mask, kl / 3 if h["variant"] == "horizon" else kl, 99.0)
        coefs.append(penalty.adapt(coefs[-1], tokens, mask))
    check({"kl_coef": np.array(coefs[1:])}, case["expected"])
    np.testing.assert_allclose(coefs[1:], case["expected"]["kl_coef"], rtol=1e-5)  # they are far below 1


@cases("tldr_query")
def test_tldr_query(case):
    h, expected = case["hyperparameters"], case["expected"]
    assert (h["format_str"], h["truncate_field"], h["truncate_text"]) == (tldr.TEMPLATE, "post", "\n")
    for row in (case["inputs"], {"prompt": h["format_str"].format(**case["inputs"])}):
        if expected["error"]:
            with pytest.raises(TooLong):
                tldr.prepare(row, lambda text: len(text.encode()), h["length"])
            continue
        prepared, cut = tldr.prepare(row, lambda text: len(text.encode()), h["length"])
        assert prepared["prompt"] == expected["text"]
        assert prepared["shown_text"] == f"{case['inputs']['title']}\n\n{expected['post']}"
        assert cut == (expected["post"] != case["inputs"]["post"])
        ids, mask = pad([list(prepared["prompt"].encode())], h["length"], left=h["pad_side"] == "left")
        assert np.where(mask, ids, h["pad_token_id"])[0].tolist() == expected["tokens"]
