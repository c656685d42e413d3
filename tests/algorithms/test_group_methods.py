"""GRPO and RLOO on the one loop."""

import numpy as np
import pytest
from support import assert_close, grads_of, nudged, parts

from rlhf_jax import advantages


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_tied_groups_and_groups_of_one_have_no_advantage(scale):
    assert not advantages.group_relative(np.full((2, 7), 123.456, np.float32), scale=scale).any()
    assert not advantages.group_relative(np.array([[1.0], [5.0]]), scale=scale).any()
    assert not advantages.leave_one_out(np.array([[1.0], [5.0]])).any()


@pytest.mark.slow
def test_a_kl_weight_of_0_spares_the_reference_pass():
    def flops(coef):
        costs = {}

        def record(phase, jitted):
            def run(*args, **kwargs):
                cost = jitted.lower(*args, **kwargs).compile().cost_analysis()["flops"]
                costs[phase] = costs.get(phase, 0) + cost
                return jitted(*args, **kwargs)

            return run

        with parts(algorithm="grpo", **{"kl.coef": coef, "model.trained_blocks": None}) as p:
            p.trainer.program, p.trainer.recompute_logprobs = record, True
            assert list(p.state.trained) == ["policy"] and ("kl" in p.collect().metrics) == bool(coef)
        return costs["measure"]

    assert flops(0.0) < 0.6 * flops(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("grpo", {"reduction": "grpo", "sequence_ratio": True}),
        ("grpo", {"mask_unfinished": True}),
        ("rloo", {}),
    ],
)
def test_accumulation_equals_the_whole_batch(algorithm, settings):
    with parts(algorithm=algorithm, **{algorithm: settings}) as p:
        batch, trained = p.collect().batch, nudged(p.state.trained)
        assert_close(grads_of(p, trained, batch, 1), grads_of(p, trained, batch))
    assert (batch.mask.any(-1) == batch.finished).all() == ("mask_unfinished" in settings)
