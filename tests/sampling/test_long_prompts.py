"""A few very long prompts change no sample, and the other prompts do not pay for their width."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support import PROMPTS, assert_close, assert_equal, parts

from rlhf_jax import functional as F
from rlhf_jax.sampling.decode import LogitsProcessor, model_decoder
from rlhf_jax.sampling.sampler import PolicyWeights, Sampler, usual_width

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
RULES = F.Sampling(6, stop_tokens=tuple(range(40)), repetition_penalty=1.5)


def sample(sampler, policy, lengths):
    prompts = [list(range(50 + n, 50 + 2 * n)) for n in lengths]
    start = F.encode(sampler.model, prompts, responses_per_prompt=2)
    return jax.device_get(sampler.generate(policy, start, np.arange(len(lengths)), jax.random.key(0)))


@pytest.mark.parametrize(
    ("name", "beams", "mesh"),
    [("llama", 1, {"data": 1}), slow("t5", 2, {"data": 1}), slow("llama", 1, {"data": 2, "fsdp": 2})],
)
def test_long_prompts_are_sampled_as_in_one_wide_batch(name, beams, mesh):
    lengths = [3, 30, 8, 9, 1, 5, 2, 20]
    with jax.set_mesh(F.make_mesh(**mesh)):
        model, params = F.load(f"tiny-random:{name}")
        wide = Sampler(model, dataclasses.replace(RULES, beams=beams))
        expected = sample(wide, PolicyWeights(params), lengths)
        sampled = sample(dataclasses.replace(wide, usual_width=7), PolicyWeights(params), lengths)
    assert_equal((sampled.sequences, sampled.finished), (expected.sequences, expected.finished))
    assert_close(sampled.logprobs, expected.logprobs)


def test_only_the_long_prompts_are_prefilled_at_full_width():
    prefilled = []

    class Spy(LogitsProcessor):
        def decoder(self, model, params, request):
            jax.debug.callback(lambda prompt: prefilled.append(prompt.shape), request.prompts.prompt)
            return model_decoder(model, params, request)

    model, params = F.load("tiny-random:llama")
    sample(Sampler(model, RULES, usual_width=8), PolicyWeights(params, Spy()), [8, 100, 3, 5])
    assert sorted(prefilled) == [(1, 100), (4, 8)]


@pytest.mark.parametrize(
    ("lengths", "width"),
    [
        ([60] * 240 + [4000], 60),
        ([*range(20, 70)] * 5 + [3000, 4000], 69),
        ([10] * 240 + [200], None),  # too little to gain
        (range(100, 1000), None),  # long prompts are common
    ],
)
def test_only_data_with_outliers_gets_a_second_width(lengths, width):
    assert usual_width(np.array(lengths), batch=8, response_tokens=256) == width


def test_a_run_takes_the_usual_width_from_its_data():
    rows = [*PROMPTS * 4, {"prompt": "a" * 400, "level": 0}]
    with parts(rows, algorithm="rloo", **{"data.max_prompt_length": 400}) as p:
        assert p.trainer.sampler.usual_width == np.sort(p.data.index["prompt"])[-2]
