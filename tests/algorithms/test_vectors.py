"""Values and gradients against those that the original implementations computed, in both precisions."""

import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, gradient_function

from rlhf_jax import Algorithm, advantages, logprobs, losses
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import grpo, ppo, rloo
from rlhf_jax.arrays.batch import Experience, Sequences, pad
from rlhf_jax.arrays.masking import select
from rlhf_jax.core.roles import Roles
from rlhf_jax.core.trainer import Sizes, Trainer
from rlhf_jax.data.encoding import Dropped
from rlhf_jax.losses import wins
from rlhf_jax.tasks import tldr

pytestmark = pytest.mark.vectors


def cases(name):
    found = json.loads((ROOT / "tests" / "vectors" / f"{name}.json").read_text())["cases"]
    assert found
    return pytest.mark.parametrize("case", found, ids=[case["name"] for case in found])


@pytest.fixture(params=["float32", "float64"])
def check(request):
    """Compares every expected entry of a case, so that none can be left out."""

    def compare(actual, expected, at_best=1e-9):
        for name, value in expected.items():
            rounded = name.endswith(("clipfrac", "accuracy"))  # the originals take these means in float32
            tolerance = 1e-4 if request.param == "float32" else 1e-6 if rounded else at_best
            np.testing.assert_allclose(actual[name], value, rtol=tolerance, atol=tolerance, err_msg=name)

    with jax.enable_x64(request.param == "float64"):
        yield compare


def arrays(case):
    return {name: jnp.asarray(x, bool if name == "mask" else float) for name, x in case["inputs"].items()}


def experience(x, **fields):
    """A batch of a case's [B, G, R] arrays, whose prompts are their own row numbers."""
    mask, rows = x["mask"], jnp.arange(len(x["mask"]))[:, None]
    sequences = Sequences(rows, rows >= 0, mask.astype(int), mask, mask)
    old = {"logprobs": x["old_logprobs"], "ref_logprobs": x["ref_logprobs"]}
    return Experience(sequences, token_scores=jnp.zeros(mask.shape), **old, **fields)


def trained_on(batch, terms, outputs):
    """Runs a method's terms through the trainer's accumulation, with the networks' outputs as the weights."""

    def forward(roles, frozen, trained, batch, *_):
        return types.SimpleNamespace(**{name: y[batch.sequences.prompt[:, 0]] for name, y in trained.items()})

    algorithm, two_groups = Algorithm("given", lambda _: terms, data="pairs"), 2 * batch.mask.shape[1]
    trainer = Trainer(
        algorithm=algorithm, settings=None, roles=Roles({}, forward), sizes=Sizes(update=two_groups)
    )
    return gradient_function(trainer, batch)({}, outputs, batch)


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
    h, x = case["hyperparameters"], {name: y[:, None] for name, y in arrays(case).items()}
    mask, estimator = x["mask"], getattr(logprobs, h["kl_estimator"])
    settings = ppo.PPOSettings(
        clip=h["cliprange"], value_clip=h["cliprange_value"], value_coef=h["vf_coef"], gamma=h["gamma"],
        lam=h["lam"], whiten_rewards=h["whiten_rewards"], extra_slot=True,
    )  # fmt: skip
    batch = experience(x, scores=x["scores"], values=x["old_values"])
    kl = KLPenalty(h["kl_coef"], estimator)
    rewards, _ = jax.jit(lambda batch: ppo.token_rewards(batch, settings, kl))(batch)
    batch, _ = jax.jit(lambda batch: ppo.add_advantages(batch, settings, kl))(batch)
    grads, metrics = trained_on(batch, ppo.terms(settings), {name: x[name] for name in case["gradients"]})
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
    controller = h["variant"] if h["target"] else "fixed"  # which RL4LMs spells as no target
    penalty = KLPenalty(controller=controller, target=h["target"], horizon=h.get("horizon"))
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
            with pytest.raises(Dropped):
                tldr.prepare(row, lambda text: len(text.encode()), h["length"])
            continue
        prepared, cut = tldr.prepare(row, lambda text: len(text.encode()), h["length"])
        assert prepared["prompt"] == expected["text"]
        assert prepared["shown_text"] == f"{case['inputs']['title']}\n\n{expected['post']}"
        assert cut == (expected["post"] != case["inputs"]["post"])
        ids, mask = pad([list(prepared["prompt"].encode())], h["length"], left=h["pad_side"] == "left")
        assert np.where(mask, ids, h["pad_token_id"])[0].tolist() == expected["tokens"]


@cases("bradley_terry")
def test_bradley_terry(case, check):
    x = {name: jnp.asarray(0.0 if y is None else y) for name, y in case["inputs"].items()}
    centering = case["hyperparameters"]["center_rewards_coefficient"] or 0.0

    def total(now):
        return losses.bradley_terry_loss(**now, margin=x["margin"], centering=centering).mean()

    loss, grads = jax.value_and_grad(total)({name: x[name] for name in case["gradients"]})
    # The original counts a tie as wrong, and the library as half.
    accuracy = wins(x["chosen"], x["rejected"]).mean() - (x["chosen"] == x["rejected"]).mean() / 2
    check(
        {"loss": loss, "accuracy": accuracy}, {name: case["expected"][name] for name in ("loss", "accuracy")}
    )
    check(grads, case["gradients"])


@cases("dpo")
def test_dpo(case, check):
    h, x = case["hyperparameters"], arrays(case)
    targets, mask = x["input_ids"][:, 1:].astype(int), x["completion_mask"][:, 1:] > 0

    def sums(logits):
        return select(mask, logprobs.token_logprobs(logits[:, :-1], targets)).sum(-1).reshape(2, -1)

    def per_pair(logps):
        ratios = logps - sums(x["ref_logits"])
        ratios = ratios / mask.sum(-1).reshape(2, -1) if h["loss_type"] == "ipo" else ratios
        return losses.dpo_loss(
            *ratios, beta=h["beta"], kind=h["loss_type"], label_smoothing=h["label_smoothing"]
        )

    @jax.jit
    def everything(logits):
        logps, ref = sums(logits), sums(x["ref_logits"])
        values = {"per_sequence_loss": per_pair(logps), "loss": per_pair(logps).mean()}
        grads = {"logits": jax.grad(lambda logits: per_pair(sums(logits)).mean())(logits)}
        for i, side in enumerate(("chosen", "rejected")):
            values |= {f"{side}_logps": logps[i], f"ref_{side}_logps": ref[i]}
            values[f"{side}_rewards"] = h["beta"] * (logps - ref)[i]
            grads[f"{side}_logps"] = jax.grad(lambda logps: per_pair(logps).mean())(logps)[i]
        return values, grads

    values, grads = everything(x["logits"])
    check(values, case["expected"])
    check(grads, case["gradients"])


@cases("grpo_advantages")
def test_grpo_advantages(case, check):
    h = case["hyperparameters"]
    rewards = arrays(case)["rewards"].reshape(-1, h["num_generations"])
    batch = Experience(None, scores=rewards, token_scores=jnp.zeros((*rewards.shape, 1)))
    batch = grpo.add_advantages(batch, grpo.GRPOSettings(scale=h["scale_rewards"]), None)
    check({"advantages": batch.advantages.ravel()}, case["expected"])


@cases("grpo_loss")
def test_grpo_loss(case, check):
    h, x = case["hyperparameters"], {name: y[:, None] for name, y in arrays(case).items()}
    width = x["mask"].shape[-1]
    spare = ((0, 0), (0, 0), (0, h["max_completion_length"] - width))  # a rollout has the full width
    x = {name: jnp.pad(y, spare) if y.ndim == 3 else y for name, y in x.items()}
    settings = grpo.GRPOSettings(
        clip=h["epsilon_low"],
        clip_high=h["epsilon_high"],
        sequence_ratio=h["importance_sampling_level"] == "sequence",
        reduction=h["loss_type"],
    )
    kl = KLPenalty(h["beta"], logprobs.k3)
    terms = Trainer(algorithm=grpo.GRPO, settings=settings, roles=Roles({}), kl=kl).terms
    grads, metrics = trained_on(experience(x, advantages=x["advantages"]), terms, {"logprobs": x["logprobs"]})
    check(metrics, case["expected"])
    check({"logprobs": grads["logprobs"][:, 0, :width]}, case["gradients"])


@cases("rloo")
def test_rloo(case, check):
    h = case["hyperparameters"]
    x = {name: y.reshape(-1, h["num_generations"], *y.shape[1:]) for name, y in arrays(case).items()}
    settings = rloo.RLOOSettings(clip=h["epsilon"], normalize_advantages=h["normalize_advantages"])
    batch = rloo.add_advantages(
        experience(x, scores=x["rewards"]), settings, KLPenalty(h["beta"], logprobs.k1)
    )
    grads, metrics = trained_on(batch, rloo.terms(settings), {"logprobs": x["logprobs"]})
    check(
        metrics | {"shaped_rewards": batch.returns.ravel(), "advantages": batch.advantages.ravel()},
        case["expected"],
    )
    check({"logprobs": grads["logprobs"].reshape(-1, x["mask"].shape[-1])}, case["gradients"])
