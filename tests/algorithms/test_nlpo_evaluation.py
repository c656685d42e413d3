"""NLPO's mask outside training, against a mask that NumPy computes from a plain policy's distribution."""

import json

import numpy as np
import pytest
from support import (
    PROMPTS,
    STOPS,
    assert_close,
    assert_equal,
    by_name,
    lines,
    nudged,
    parts,
    small_config,
    train,
)

from rlhf_jax import Policy, UserError, evaluate
from rlhf_jax.config.checks import check
from rlhf_jax.run import modes

EOS = 256
MASK = {"mask_type": "learned_top_p", "top_mask": 0.05, "min_tokens_to_keep": 2}


def by_hand(mask_model, prompt, before, stops=()):
    """The tokens whose betters hold at most p, and the stop tokens."""
    probs = np.exp(mask_model.next_token_logprobs([prompt], [[before]], temperature=1.0)[0, 0].astype(float))
    order = np.argsort(-probs)
    kept = (np.cumsum(probs[order]) - probs[order] <= MASK["top_mask"]) | (np.arange(len(order)) < 2)
    return sorted({*order[kept].tolist(), EOS, *stops})


def assert_masked(masked, plain, mask_model, stops):
    drawn = masked.generate(["ab"], responses_per_prompt=8, max_new_tokens=3, stop_tokens=stops, key=0)
    assert drawn.mask[..., 1].any()
    for tokens, logprobs in zip(drawn.tokens[0].tolist(), drawn.logprobs[0], strict=True):
        for t, token in enumerate(x for x in tokens if x >= 0):
            allowed = by_hand(mask_model, "ab", tokens[:t], stops)
            probs = np.exp(plain.next_token_logprobs(["ab"], [[tokens[:t]]])[0, 0])
            assert token in allowed and len(allowed) < 30
            assert logprobs[t] == pytest.approx(np.log(probs[token] / probs[allowed].sum()), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_loaded_policy_is_its_own_mask_model(family):
    name = f"tiny-random:{family}"
    masked, plain = (Policy.from_pretrained(name, temperature=0.7, nlpo=x) for x in (MASK, None))
    assert_masked(masked, plain, plain, (7,))
    tokens = masked.sample(["ab"], sample_len=2).tokens
    assert_close(masked.eval(["ab"], tokens).logprobs, plain.eval(["ab"], tokens).logprobs)
    for settings, message in (
        ({"beams": 2}, "cannot apply a token mask"),
        ({"beta": 1}, "no generation setting"),
    ):
        with pytest.raises(UserError, match=message):
            masked.generate(["ab"], **settings)


@pytest.mark.slow
def test_a_run_samples_under_the_lagged_model_of_the_checkpoint_it_uses(tmp_path):
    def rising(trainer_state, completions, **_):
        return [trainer_state.global_step] * len(completions)

    # The mask model is the untrained one at step 1, which is the best, and is refreshed at steps 2 and 4.
    settings = {"algorithm": "nlpo", "nlpo": MASK | {"refresh_every": 2}, "optimizer.learning_rate": 0.02}
    settings |= {
        "evaluation": {"every": 1, "best_metric": "rising", "lower_is_better": True},
        "train.steps": 4,
    }
    settings |= {"evaluation.metrics": (rising,)}
    on, off = (train(tmp_path / str(x), **settings, **{"nlpo.mask_evaluation": x}) for x in (True, False))
    assert_equal(on.state.trained, off.state.trained)
    assert on.summary["result"]["step"] == 1 and "allowed_tokens" not in off.summary["after"]
    untrained = Policy.from_pretrained("tiny-random:gpt2")
    on.policy.settings["stop_tokens"] = off.policy.settings["stop_tokens"] = ()
    assert_masked(on.policy, off.policy, untrained, ())
    with pytest.raises(AssertionError):
        assert_masked(on.policy, off.policy, off.policy, ())

    # The other modes find it too, even in the run that was trained without the option.
    (rows := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS[:5]))
    config = small_config(**settings, **{"nlpo.mask_evaluation": True, "data.validation": str(rows)})
    found = evaluate(config, off.workdir)
    for name in ("reward", "entropy", "allowed_tokens"):
        assert found[name] == pytest.approx(on.summary["after"][name], rel=1e-5)
    modes.generate(config, off.workdir)
    for row in lines(off.workdir / "generations.jsonl"):
        ids = row["completion_ids"]
        assert all(x in by_hand(untrained, row["prompt"], ids[:t], STOPS) for t, x in enumerate(ids))


@pytest.mark.slow
def test_a_checkpoint_without_a_mask_model_is_refused(shared_run, tmp_path):
    workdir = shared_run("ppo").copy(tmp_path / "run")
    with pytest.raises(UserError, match="no lagged copy of the policy"):
        modes.export(small_config("nlpo", nlpo={"mask_evaluation": True}), workdir)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (True, "must be a dict"),
        ({"top_p": 0.9}, "keys among: mask_type"),
        ({"mask_type": "top_p"}, "nlpo.mask_type is 'top_p'"),
        ({"top_mask": 0.9}, "takes a whole number"),
        ({"top_mask": "9"}, "nlpo.top_mask is '9'"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises(UserError, match=message):
        Policy.from_pretrained("tiny-random:gpt2", nlpo=mask)


def test_beam_search_under_the_mask_is_refused():
    with pytest.raises(UserError, match="Beam search cannot apply"):
        check(small_config("nlpo", nlpo={"mask_evaluation": True}, evaluation={"beams": 2}))
    with pytest.raises(UserError, match="needs sampled rollouts"):
        check(small_config("nlpo", generation={"beams": 2}))
    check(small_config("nlpo", evaluation={"beams": 2}))


def test_merging_the_policys_lora_for_an_export_leaves_the_mask_model_as_it_was():
    with parts(algorithm="nlpo", **{"model.lora_rank": 2, "nlpo.mask_evaluation": True}) as p:
        trained = p.state.trained | {"policy": nudged(p.state.trained["policy"], 0.3)}
        policy = p.networks.roles.policy(*p.networks.as_exported(p.frozen, trained, "float32"))
        mask_model = policy.processor.for_decoding(policy.params, lambda params: params).lagged
    base = by_name(p.frozen["base"])  # the lagged copy is still the untrained policy
    assert_close({name: by_name(mask_model)[name] for name in base}, base)
