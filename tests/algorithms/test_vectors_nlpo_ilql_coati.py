"""The vectors of RL4LMs, trlX and Coati, through the sampler's rules and the trainers' own terms."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_vectors import cases, check, trained_on  # noqa: F401

from rlhf_jax import Experience, logprobs, losses
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import coati, ilql
from rlhf_jax.algorithms.ilql import guided_logits, return_moments
from rlhf_jax.algorithms.nlpo import MaskSettings, allowed_tokens
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.core.roles import Forward, Role, Roles
from rlhf_jax.sampling.rules import FORBIDDEN, Sampling
from rlhf_jax.tasks import randomwalks

pytestmark = pytest.mark.vectors
# ruff: noqa: F811


def inputs(case):
    return {name: None if x is None else jnp.asarray(x) for name, x in case["inputs"].items()}


def numbered(mask):
    """Sequences of [B, R] actions, whose prompts are their own row numbers."""
    rows, mask = jnp.arange(len(mask))[:, None], mask[:, None] > 0
    return Sequences(rows, rows >= 0, mask.astype(int), mask, mask)


@cases("nlpo_masks")
def test_nlpo_masks(case, check):
    h, x = case["hyperparameters"], inputs(case)
    settings = MaskSettings(**{name: value for name, value in h.items() if name != "special_ids"})
    ranked = x["mask_model_logits" if settings.learned else "policy_logits"]
    mask = allowed_tokens(ranked, settings, tuple(h["special_ids"]))
    sequences = numbered(jnp.ones((len(mask), 1))).replace(
        response=x["actions"][:, None, None], allowed=jnp.packbits(mask, axis=-1)[:, None, None]
    )
    # A model whose hidden states are its logits.
    model = types.SimpleNamespace(
        hidden_and_routed=lambda params, *_: (params["logits"][:, None, None], ()),
        project=lambda _, x: x,
        vocabulary=lambda _: {},
        dtype=None,
    )

    def total(logits):
        roles = Roles({"policy": Role(model)})
        now = Forward(roles, {"base": {"logits": logits}}, {}, Experience(sequences), Sampling(1), 64)
        found = {
            "raw_logprobs": now.raw_logprobs,
            "masked_logprobs": now.logprobs,
            "masked_entropy": now.entropy,
        }
        return now.logprobs.sum(), {name: y[:, 0, 0] for name, y in found.items()}

    grads, actual = jax.grad(total, has_aux=True)(x["policy_logits"])
    check(actual | {"mask": mask}, {k: y for k, y in case["expected"].items() if not k.endswith("_upstream")})
    check({"policy_logits": grads}, case["gradients"])


@cases("ilql_loss")
def test_ilql_losses(case, check):
    h, x = case["hyperparameters"], inputs(case)
    actions = jnp.take_along_axis(x["input_ids"], x["actions_ixs"] + 1, 1)
    live = x["dones"][:, :-1] > 0
    terms = ilql.terms(ilql.ILQLSettings(tau=h["tau"], gamma=h["gamma"]))
    batch = Experience(numbered(live), scores=x["rewards"].sum(-1, keepdims=True))

    def total(now):
        qs, targets = (jnp.moveaxis(now[name], 0, 2)[:, None] for name in ("qs", "target_qs"))
        q, target_q = (
            jnp.take_along_axis(y, actions[:, None, :, None, None], -1)[..., 0] for y in (qs, targets)
        )
        view = types.SimpleNamespace(
            q=q, target_q=target_q, q_logsumexp=jax.nn.logsumexp(qs, -1), values=now["vs"][:, None, :-1]
        )
        out = {
            "loss_q": losses.ilql_q_loss(q, view.values, x["rewards"][:, None], batch.mask, gamma=h["gamma"]),
            "loss_v": terms["value"].fn(view, batch)[0],
            "loss_cql": terms["cql"].fn(view, batch),
        }
        if x["raw_returns"] is not None:  # then the last action has the only reward, as in the trainer
            out["loss_q"] = terms["q"].fn(view, batch)[0]
        out = {name: (y * terms["q"].weights(batch)).sum() for name, y in out.items()}
        targeted = x["attention_mask"][:, 1:] > 0
        chosen = logprobs.token_logprobs(now["logits"][:, :-1], x["input_ids"][:, 1:])
        out["loss_awac"] = masked_mean(losses.cloning_loss(chosen, targeted), targeted)
        rest = h["cql_scale"] * out["loss_cql"] + h["awac_scale"] * out["loss_awac"]
        return (loss := out["loss_q"] + out["loss_v"] + rest), out | {"loss": loss}

    grads, actual = jax.jit(jax.grad(total, has_aux=True))({name: x[name] for name in case["gradients"]})
    check(actual, case["expected"])
    check(grads, case["gradients"])
    if raw := case["inputs"]["raw_returns"]:
        mean, spread = return_moments(np.array(raw))
        check({"returns": (np.array(raw) - mean) / spread}, {"returns": x["rewards"].sum(-1)})


@cases("ilql_sampling")
def test_guided_sampling(case, check):
    h, x = case["hyperparameters"], inputs(case)
    forbidden = None if x["logit_mask"] is None else x["logit_mask"][x["last_token"]] > 0
    sampling = Sampling(1, temperature=h["temperature"], top_k=h["top_k"])
    guided = guided_logits(x["logits"], x["target_qs"], x["vs"], h["beta"], forbidden)
    drawn_from = sampling.filter(sampling.policy_logits(guided, jnp.array(0)))
    actual = {
        "guided_logits": np.where(drawn_from > FORBIDDEN / 4, drawn_from * h["temperature"], np.nan),
        "probs": jax.nn.softmax(drawn_from),
    }
    check(actual, {name: np.array(y, float) for name, y in case["expected"].items()})


@cases("ilql_randomwalks")
def test_random_walks(case):
    graph, paths = randomwalks.graph(case["hyperparameters"]["numpy_random_state"]), case["inputs"]["paths"]
    expected = case["expected"]
    assert graph.edges.tolist() == case["inputs"]["adjacency"]
    assert graph.walks[: len(expected["first_walks"])] == expected["first_walks"]
    assert graph.shortest()[1:].tolist() == expected["shortest_lengths"]
    assert [graph.length(path) or 100 for path in paths] == expected["lengths"]
    assert [graph.optimality(path) for path in paths] == pytest.approx(expected["optimality"], abs=1e-6)


@cases("coati")
def test_coati(case, check):
    h, x, cut = case["hyperparameters"], inputs(case), case["hyperparameters"]["prompt_length"]
    rows, response = case["inputs"]["sequences"], x["sequences"][:, cut:]
    said = [
        row[cut : row.index(h["eos_token_id"], cut) + 1 if h["eos_token_id"] in row[cut:] else None]
        for row in rows
    ]
    prompts = [[token for token in row[:cut] if token != h["pad_token_id"]] for row in rows]
    sequences = Sequences.from_lists(
        prompts, [[ids] for ids in said], prompt_length=cut, response_length=response.shape[1]
    )
    old, ref = (
        logprobs.token_logprobs(x[name][:, cut - 1 : -1], response) for name in ("actor_logits", "ref_logits")
    )
    batch = Experience(
        sequences, logprobs=old[:, None], ref_logprobs=ref[:, None], values=x["old_values"][:, None],
        scores=x["scores"][:, None], token_scores=jnp.zeros(sequences.response.shape),
    )  # fmt: skip
    batch, _ = coati.add_advantages(batch, coati.CoatiSettings(), KLPenalty(h["kl_coef"], logprobs.k3))
    flat = batch.flat
    assert flat.sequences.tolist() == rows and flat.advantages.shape == (len(rows),)

    settings = coati.CoatiSettings(clip=h["eps_clip"], value_clip=h["value_clip"], critic_reads_response=True)
    outputs = {"logprobs": x["new_log_probs"][:, None], "final_values": x["new_values"][:, None]}
    grads, metrics = trained_on(
        batch.replace(sequences=numbered(flat.action_mask)), coati.terms(settings), outputs
    )

    def pretraining(logits):
        labels = x["ptx_labels"][:, 1:]
        chosen = logprobs.token_logprobs(logits[:, :-1], labels)
        return masked_mean(losses.cloning_loss(chosen, labels != -100), labels != -100)

    ptx_loss, ptx_grads = jax.value_and_grad(pretraining)(x["ptx_logits"])
    actual = flat._asdict() | {
        "ref_log_probs": ref,
        "approx_kl": (x["scores"] - flat.reward) / h["kl_coef"],
        "policy_loss": metrics["loss/policy"],
        "value_loss": metrics["loss/value"],
        "ptx_loss": ptx_loss,
    }
    # The original adds 1e-8 to every count of tokens.
    check(actual, case["expected"], at_best=1e-7)
    theirs = {"new_log_probs": grads["logprobs"][:, 0], "new_values": grads["final_values"][:, 0]}
    check(theirs | {"ptx_logits": ptx_grads}, case["gradients"], at_best=1e-7)
    assert not select(~flat.action_mask, theirs["new_log_probs"]).any()
