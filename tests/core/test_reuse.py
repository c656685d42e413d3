"""What the sampler has computed is not computed again, and the results are the same."""

import dataclasses

import jax
import numpy as np
import pytest
from support import assert_close, nudged, parts

from rlhf_jax.core import online
from rlhf_jax.core.trainer import Trainer

KEY = jax.random.key(0)
ROWS = [{"prompt": "abcdefghij"[i:] * 4} for i in range(4)]


def collect(p, trainer, **options):
    return online.collect(
        trainer, p.frozen, nudged(p.state.trained, 0.2), p.data.batch(range(4)), KEY, 0, **options
    )


@pytest.mark.slow
def test_a_frozen_encoder_runs_once_for_sampling_and_the_forward_pass(monkeypatch):
    flops = []

    def counted(trainer, phase, jitted):
        def run(*args, **options):
            flops.append(jitted.lower(*args, **options).compile().cost_analysis()["flops"])
            return jitted(*args, **options)

        return run

    monkeypatch.setattr(Trainer, "program", counted)
    with parts(ROWS, **{"model.name": "tiny-random:t5"}) as p:
        twice = dataclasses.replace(p.trainer.sampler, keeps_encoding=False)
        trainers = p.trainer, dataclasses.replace(p.trainer, sampler=twice)
        actual, expected = (collect(p, trainer, training=True).batch for trainer in trainers)
    assert_close(*((x.values * x.mask, x.ref_logprobs) for x in (actual, expected)), 1e-5)
    sampling, forward, plain_sampling, plain_forward = flops
    assert sampling < 1.05 * plain_sampling and forward < 0.7 * plain_forward


@pytest.mark.parametrize("temperature", [0.7, pytest.param(0.3, marks=pytest.mark.slow)])
def test_validation_reuses_the_samplers_logprobs_only_at_the_training_temperature(temperature):
    with parts() as p:
        sampler = p.trainer.sampler
        sampler = dataclasses.replace(
            sampler, sampling=dataclasses.replace(sampler.sampling, temperature=temperature)
        )
        actual, expected = (
            collect(p, dataclasses.replace(p.trainer, sampler=sampler, recompute_logprobs=x))
            for x in (False, True)
        )
    assert actual.batch.logprobs_from_sampler == (temperature == 0.7)
    assert actual.statistics.keys() == expected.statistics.keys()
    for name, values in expected.statistics.items():
        np.testing.assert_allclose(actual.statistics[name], values, atol=1e-4, err_msg=name)
