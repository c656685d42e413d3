"""Invariants of a rollout and its update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_equal, gradient_function, grads_of, nudged, parts, updated

from rlhf_jax import Term, logprobs
from rlhf_jax.arrays.batch import response_mean

LAYOUTS = {
    "shared, top block": {},
    "separate, top block": {"critic.trunk": "separate"},
    "separate, all weights": {"critic.trunk": "separate", "model.trained_blocks": None},
    "from a reward model": {"critic.trunk": "separate", "critic.name": "tiny-random:gpt2"},
    "seq2seq": {"model.name": "tiny-random:t5"},
    "LoRA": {"model.name": "tiny-random:llama", "model.lora_rank": 2, "model.trained_blocks": None},
    "adapters": {"model.name": "tiny-random:bart", "model.adapter_width": 4},
}


CASES = LAYOUTS | {
    "minimum length": {"generation.min_new_tokens": 3},
    "bfloat16": {"model.dtype": "bfloat16"},
}


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * bool(fields)) for name, fields in CASES.items()]
)
def test_the_first_kl_is_0_and_the_first_ratio_1(case):
    with parts(**CASES[case]) as p:
        batch, _, collected, _ = p.collect()
        state, metrics = updated(p, batch)
    exact = p.config.model.dtype == "float32"
    assert np.abs(collected["kl"]).max() < 1e-5
    gap = metrics["sampler_gap"][0] if batch.logprobs_from_sampler else collected["sampler_gap"]
    assert gap < (1e-5 if exact else 1e-2)
    assert abs(metrics["ratio"][0] - 1) < (1e-5 if exact else 1e-3) and metrics["clip_fraction"][0] == 0
    assert metrics["approx_kl"][0] < 1e-3 * metrics["approx_kl"][-1]
    assert {x.dtype.name for x in jax.tree.leaves((state.trained, state.opt_state)) if x.ndim} == {"float32"}


@pytest.mark.slow
def test_tiny_steps_move_the_weights_under_bfloat16():
    with parts(**{"model.dtype": "bfloat16", "optimizer.learning_rate": 1e-6}) as p:
        state, _ = updated(p, p.collect().batch)
    before, after = (s.trained["policy"]["block_1"]["mlp"]["up"]["weight"] for s in (p.state, state))
    assert p.frozen["base"]["block_0"]["mlp"]["up"]["weight"].dtype == jnp.bfloat16
    assert np.mean(before != after) > 0.9


def test_only_the_top_blocks_have_overlays_and_optimizer_state():
    with parts() as p:
        assert {role: set(tree) for role, tree in p.state.trained.items()} == {
            "policy": {"block_1", "final_norm"},
            "critic": {"head"},
        }
        assert optax.tree.size(p.state.opt_state) == 2 * optax.tree.size(p.state.trained) + 1


@pytest.mark.slow
def test_sharing_the_frozen_activations_changes_no_gradient():
    with parts(**LAYOUTS["separate, top block"]) as p:
        batch, trained = p.collect().batch, nudged(p.state.trained)
        assert [x.depth for x in batch.frozen_activations.values()] == [1]
        assert_close(grads_of(p, trained, batch), grads_of(p, trained, batch.replace(frozen_activations={})))


@pytest.mark.slow
@pytest.mark.parametrize(("trunk", "reaches"), [("shared", True), ("separate", False)])
def test_the_value_loss_reaches_the_policy_only_through_a_shared_trunk(trunk, reaches):
    with parts(**{"critic.trunk": trunk}) as p:
        terms = {"value": p.trainer.terms["value"]}
        grads, _ = grads_of(p, p.state.trained, p.collect().batch, terms=terms)
    assert optax.tree.norm(grads["critic"]) > 0 and (optax.tree.norm(grads["policy"]) > 0) == reaches


def test_accumulation_equals_the_whole_batch():
    per_response = Term(lambda now, batch: now.logprobs.sum(-1) * batch.columns["level"], 0.01, response_mean)
    settings = {"ppo.entropy_coef": 0.1, "ppo.extra_slot": True, "train.loss_terms": {"own": per_response}}
    with parts(**settings, **{"train.batch_size": 5, "ppo.minibatches": 1}) as p:
        batch, trained = p.collect().batch, nudged(p.state.trained)
        assert len(set(np.ravel(batch.mask.sum(-1)))) >= 3
        whole = grads_of(p, trained, batch)
        for size in (1, 4):  # groups are split; the last microbatch is filled up
            grads, metrics = grads_of(p, trained, batch, size)
            assert_close(grads, whole[0])
            assert metrics == pytest.approx(whole[1], rel=1e-4, abs=1e-6)
    terms = [whole[1][f"loss/{name}"] for name in ("policy", "value", "entropy", "own")]
    assert whole[1]["loss"] == pytest.approx(np.dot([1, 0.1, -0.1, 0.01], terms), abs=1e-5)


@pytest.mark.slow
def test_chunking_a_rollout_changes_nothing():
    results = []
    for settings in ({}, {"train.rollout_microbatch_size": 1, "train.logits_chunk": 4}):
        with parts(**settings) as p:
            results.append(p.collect().batch)
    assert_equal(results[1].sequences, results[0].sequences)
    assert_close(results[1].replace(sequences=None), results[0].replace(sequences=None), 1e-5)


SIX = {"train.batch_size": 6, **LAYOUTS["separate, all weights"]}


@pytest.fixture(scope="module")
def on_one_device():
    with parts(**SIX) as p:
        batch, trained = jax.device_get(p.collect().batch), nudged(p.state.trained)
        return batch, trained, grads_of(p, trained, batch)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
@pytest.mark.parametrize("mesh", [{"data": 8}, {"data": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_eight_devices_equal_one_on_a_batch_of_six(on_one_device, mesh):
    batch, trained, (grads, metrics) = on_one_device
    with parts(**SIX, mesh=mesh) as p:
        sharded_grads, sharded_metrics = grads_of(p, trained, batch)
        collected = p.collect().batch
    assert_close(sharded_grads, grads)
    assert sharded_metrics == pytest.approx(metrics, rel=1e-4, abs=1e-6)
    assert_equal(collected.sequences, batch.sequences)
    assert_close(collected.advantages, batch.advantages)
    shards = mesh.get("fsdp", 1) * mesh.get("tensor", 1)
    for tree in (
        p.frozen["base"],
        p.state.trained["critic"],
        optax.tree.get(p.state.opt_state, "nu")["policy"],
    ):
        weight = tree["block_0"]["mlp"]["down"]["weight"]
        assert len(weight.devices()) == 8 and weight.addressable_shards[0].data.size * shards == weight.size


def test_the_update_equals_a_python_loop_over_shuffled_minibatches():
    seen = Term(lambda now, batch: 2.0 ** batch.columns["level"], 0, response_mean)
    with parts(**{"train.loss_terms": {"seen": seen}, "optimizer.custom": optax.sgd(0.1)}) as p:
        batch = p.collect().batch
        state, metrics = updated(p, batch)
        # The mean of 2^row over a minibatch of two spells its rows out in binary.
        minibatches = [np.flatnonzero(round(2 * x) >> np.arange(4) & 1) for x in metrics["seen"].tolist()]
        trained = p.state.trained
        for rows in minibatches:
            minibatch = jax.tree.map(lambda x, rows=rows: np.asarray(x)[rows], batch)
            grads = gradient_function(p.trainer, minibatch)(p.frozen, trained, minibatch)[0]
            trained = optax.tree.add_scale(trained, -0.1, grads)
    assert [sorted(np.concatenate(minibatches[i : i + 2])) for i in (0, 2)] == [[0, 1, 2, 3]] * 2
    assert_close(state.trained, trained, 1e-5)
    assert state.step == 1


@pytest.mark.slow
def test_epochs_stop_at_the_kl_threshold():
    with parts() as p:
        batch = p.collect().batch
        kls = updated(p, batch)[1]["approx_kl"]
    with parts(**{"ppo.stop_kl": float(kls[1]) / 2 / 1.5}) as p:
        state, metrics = updated(p, batch)
    assert metrics["applied"].tolist() == [1, 0, 0, 0] and metrics["ran"].tolist() == [1, 1, 0, 0]
    assert optax.tree.get(state.opt_state, "count") == 1


def test_a_non_finite_minibatch_is_skipped_and_the_others_apply():
    with parts() as p:
        batch = p.collect().batch
        state, metrics = updated(p, batch.replace(advantages=batch.advantages.at[0, 0, 0].set(jnp.nan)))
        assert metrics["non_finite"].sum() == metrics["applied"].sum() == 2
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((state.trained, state.opt_state)))
        state, _ = updated(p, batch.replace(returns=batch.returns + jnp.inf))
    assert_equal((state.trained, state.opt_state), (p.state.trained, p.state.opt_state))
    assert state.bad_updates == 4


@pytest.mark.slow
def test_a_term_from_outside_gets_exact_kl_and_its_gradient():
    def exact_kl(now, batch):
        return now.map_logits(logprobs.exact_kl, ["policy", "reference"])

    terms = {"policy": None, "value": None, "exact_kl": Term(exact_kl, 3.0)}
    with parts(**{"train.loss_terms": terms, "train.logits_chunk": 8}) as p:
        batch, trained = p.collect().batch, nudged(p.state.trained, 0.1)
        grads, metrics = grads_of(p, trained, batch, 2)
        model, base = p.networks.roles["policy"].model, p.frozen["base"]

        def by_hand(top):
            logp, logq = (
                jax.nn.log_softmax(model.logits(w, model.hidden(w, batch.sequences)) / 0.7)
                for w in (base | top, base)
            )
            return 3 * (jnp.exp(logp) * (logp - logq)).sum(-1).mean(where=batch.mask)

        value, expected = jax.jit(jax.value_and_grad(by_hand))(trained["policy"])
    assert value > 1e-3 and metrics["loss"] == pytest.approx(float(value), rel=1e-3)
    assert_close(grads["policy"], expected, 1e-3)


def test_token_rewards_and_the_kl_penalty_reach_the_returns():
    def by_position(completion_ids, **_):
        return [[0.1 * t for t in range(len(ids))] for ids in completion_ids]

    settings = {"reward.functions": (by_position, lambda prompts: [2.0] * len(prompts)), "kl.coef": 0.5}
    with parts(**settings, **{"ppo.lam": 1.0, "score.missing_eos_penalty": 1.0}) as p:
        batch = jax.device_get(p.collect(p.state.replace(trained=nudged(p.state.trained, 0.1))).batch)
    rewards = np.where(batch.mask, 0.1 * np.arange(6) - 0.5 * (batch.logprobs - batch.ref_logprobs), 0)
    expected = rewards[..., ::-1].cumsum(-1)[..., ::-1] + (1.0 + batch.finished)[..., None]
    assert 0 < batch.finished.mean() < 1
    np.testing.assert_allclose(batch.returns[batch.mask], expected[batch.mask], atol=1e-5)
