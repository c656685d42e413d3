"""Leaving padding out changes no result, and saves the work."""

import jax
import numpy as np
import pytest
from support import assert_close, grads_of, nudged, parts

from rlhf_jax.arrays.packing import Packing


def test_tokens_go_to_the_front_and_back_and_so_do_gradients():
    live = np.array([[[0, 1, 1]], [[1, 0, 1]]], bool)
    x, layout = np.arange(1.0, 7).reshape(2, 1, 3), Packing.of(live, 5)
    assert layout.pack(x).tolist() == [[[2, 3, 4, 6, 0]]]
    assert layout.unpack(layout.pack(x)).tolist() == (x * live).tolist()
    assert (
        jax.grad(lambda x: (layout.unpack(layout.pack(x) ** 2)).sum())(x).tolist() == (2 * x * live).tolist()
    )


def test_too_small_a_capacity_is_loud():
    layout = Packing.of(np.ones((2, 1, 3), bool), 5)
    assert np.isnan(layout.unpack(layout.pack(np.ones((2, 1, 3))))).all()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_the_samplers_logprobs_give_the_update_of_a_second_pass(algorithm):
    found = []
    for trusted in (True, False):
        with parts(algorithm=algorithm, **{"generation.min_new_tokens": 2}) as p:
            p.trainer.recompute_logprobs = not trusted
            state = p.state.replace(trained=nudged(p.state.trained))
            collected = p.collect(state)
            grads, metrics = grads_of(p, state.trained, collected.batch)
            assert ("sampler_gap" in metrics) == trusted != ("sampler_gap" in collected.metrics)
            assert (metrics | collected.metrics)["sampler_gap"] < 1e-5
            found.append((grads, [collected.metrics[name] for name in ("kl", "kl_k3", "entropy")]))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)
