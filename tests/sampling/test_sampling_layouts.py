"""However the sampler holds the weights, it draws the tokens that the training layout gives."""

import dataclasses

import jax
import numpy as np
import pytest
from support import assert_close, assert_equal, nudged, parts

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling.sampler import Layout

LORA = {"name": "tiny-random:qwen2", "lora_rank": 2, "trained_blocks": None}


def sampled(layouts, mesh, model, lagged=False):
    nlpo = {"algorithm": "nlpo", "nlpo.top_mask": 30.0} if lagged else {}
    with parts(model=model, mesh=mesh, **nlpo) as p:
        # The noise differs from leaf to leaf, so NLPO's lagged copy is not the policy.
        policy = p.trainer.roles.policy(p.frozen, sharding.place(nudged(p.state.trained, 0.1)))
        s = p.data.batch(range(8)).sequences
        inputs = Sequences.unanswered(s.prompt, s.prompt_mask, 2), np.arange(8), jax.random.key(0)
        samplers = [dataclasses.replace(p.trainer.sampler, layout=layout) for layout in layouts]
        return [jax.device_get(sampler.generate(policy, *inputs)) for sampler in samplers]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh", "layouts", "lagged"),
    [
        (LORA, {"fsdp": 4, "tensor": 2}, [Layout(1, True, True), Layout(2), Layout(4, True)], False),
        ({"name": "tiny-random:t5", "lora_rank": 2}, {"fsdp": 2}, [Layout(1, True, True)], False),
        (LORA, {"fsdp": 2}, [Layout(1, True, True)], True),
    ],
    ids=["decoder", "encoder-decoder", "NLPO"],
)
def test_every_layout_samples_what_one_device_does(model, mesh, layouts, lagged):
    [expected] = sampled([Layout()], {"data": 1}, model, lagged)
    for found in sampled(layouts, {"data": 1} | mesh, model, lagged):
        assert_equal(found.sequences, expected.sequences)
        assert_close((found.logprobs, found.entropy), (expected.logprobs, expected.entropy))
