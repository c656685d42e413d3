"""Leaving padding out changes no result, and saves the work."""

import dataclasses

import jax
import numpy as np
import pytest
from support import assert_close, grads_of, nudged, parts

from rlhf_jax.arrays import packing
from rlhf_jax.arrays.batch import Capacity, Sequences
from rlhf_jax.arrays.chunks import balanced_chunks, deal_responses
from rlhf_jax.arrays.packing import Packing
from rlhf_jax.core import online
from rlhf_jax.core.update import Minibatcher, gradients

LENGTHS = (3, 250, 20, 1, 4, 9, 13, 12)
ROWS = [
    {"prompt": "abcdefghij"[i] * n, "chosen": "uvw"[i % 3] * LENGTHS[-i - 1], "rejected": "9" * (1 + i)}
    for i, n in enumerate(LENGTHS)
]
KEY = jax.random.key(0)


def test_tokens_go_to_the_front_and_back_and_so_do_gradients():
    live = np.array([[[0, 1, 1]], [[1, 0, 1]]], bool)
    x, layout = np.arange(1.0, 7).reshape(2, 1, 3), Packing.of(live, 5)
    assert layout.pack(x).tolist() == [[[2, 3, 4, 6, 0]]]
    assert layout.unpack(layout.pack(x)).tolist() == (x * live).tolist()
    assert (
        jax.grad(lambda x: (layout.unpack(layout.pack(x) ** 2)).sum())(x).tolist() == (2 * x * live).tolist()
    )


def test_too_small_a_budget_is_loud():
    layout = Packing.of(np.ones((2, 1, 3), bool), 5)
    assert np.isnan(layout.unpack(layout.pack(np.ones((2, 1, 3))))).all()


def test_a_budget_holds_the_fullest_chunk_and_comes_in_few_sizes():
    random, found = np.random.default_rng(0), set()
    for _ in range(60):
        lengths = random.integers(1, random.integers(2, 513), 8)
        s = Sequences.from_lists([[1] * n for n in lengths], [[[1]]] * 8, prompt_length=512)
        found.add(capacity := packing.for_groups(s, 4).capacity.prompt)
        need = lengths.reshape(2, 4).sum(1).max()
        assert need <= (capacity or 2048) <= max(2 * need, 128)
    assert found <= {128, 256, 512, 1024, 1536, None} and len(found) > 3


def test_rows_are_dealt_so_that_microbatches_cost_alike():
    costs = np.array([9, 8, 7, 6, 3, 2, 1])
    chunks, real = balanced_chunks(jax.numpy.array(costs), costs, 4)
    assert sorted(np.asarray(chunks)[np.asarray(real)]) == sorted(costs) and chunks.sum(1).tolist() == [
        19,
        18,
    ]


def test_a_group_is_dealt_so_that_its_pieces_cost_alike():
    groups = [[[n] * n for n in group] for group in ((9, 8, 2, 1), (3, 4, 7, 5))]
    s = Sequences.from_lists([[5], [6, 7]], groups)
    dealt = deal_responses(s, s.response_mask.sum(-1), 2)
    assert (
        dealt.response[..., 0].tolist() == dealt.action_mask.sum(-1).tolist() == [[9, 1, 8, 2], [7, 3, 5, 4]]
    )
    assert dealt.prompt.tolist() == s.prompt.tolist()
    with pytest.raises(AssertionError, match="shape"):
        deal_responses(np.zeros((2, 3)), s.response_mask.sum(-1), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "model", "mesh"),
    [
        ("dpo", {"name": "tiny-random:mistral", "trained_blocks": None}, {}),
        ("sft", {"name": "tiny-random:t5", "trained_blocks": None}, {}),
        ("sft", {"name": "tiny-random:qwen3", "lora_rank": 2, "remat": True}, {}),
        ("reward_model", {"trained_blocks": None}, {"data": 1, "fsdp": 2, "tensor": 2}),
        ("ilql", {}, {"data": 2}),
    ],
)
def test_offline_gradients_are_the_same_with_less_work(algorithm, model, mesh):
    rows = (
        ROWS
        if algorithm in ("dpo", "reward_model")
        else [{"prompt": x["prompt"], "completion": x["chosen"], "reward": i} for i, x in enumerate(ROWS)]
    )
    lengths = {"max_prompt_length": 250, "max_completion_length": 251}
    settings = {"model": model, "mesh": mesh, "data": lengths, "train.batch_size": 8, "reward.functions": ()}
    with parts(rows, algorithm=algorithm, **settings, **{"train.microbatch_size": 4}) as p:
        trained, batch = nudged(p.state.trained), p.collect().batch
        minibatcher = Minibatcher.of(p.trainer)
        packed = batch.replace(sequences=packing.fitted(batch.sequences, Capacity(8, 8), minibatcher, KEY))
        assert None not in packed.sequences.capacity[:2] and batch.sequences.capacity == Capacity()
        rows = np.asarray(minibatcher.minibatch_rows(KEY, 8)[0])
        packed = jax.tree.map(lambda x: np.asarray(x)[rows], packed)
        for ours, plain in zip(grads_of(p, trained, packed, 4), grads_of(p, trained, batch, 4), strict=True):
            assert_close(ours, plain)

        def flops(batch):
            step = jax.jit(lambda trained, batch: gradients(p.trainer, p.frozen, trained, batch))
            return step.lower(trained, batch).cost_analysis()["flops"]

        assert flops(packed) < 0.9 * flops(batch)


@pytest.mark.slow
def test_a_rollout_is_the_same_and_keeps_no_budget():
    settings = {"data.max_prompt_length": 250, "train.batch_size": 8, "ppo.extra_slot": True}
    with parts(ROWS, **settings, **{"critic.trunk": "separate", "generation.max_new_tokens": 24}) as p:
        trained, rows = nudged(p.state.trained), p.data.batch(range(8))
        start = Sequences.unanswered(rows.sequences.prompt, rows.sequences.prompt_mask, 2)
        assert packing.for_groups(start, 64).capacity.prompt == 512
        trainers = [
            dataclasses.replace(p.trainer, sizes=p.trainer.sizes._replace(pack=on)) for on in (True, False)
        ]
        packed, plain = (online.collect(x, p.frozen, trained, rows, KEY, 0).batch for x in trainers)
    assert (
        packed.sequences.capacity == Capacity()
        and (packed.sequences.response == plain.sequences.response).all()
    )
    live = packing.live_slots(plain.sequences.response_mask, 24)
    assert np.ptp(packed.values[~live]) == 0 < np.ptp(plain.values[~live])  # so responses were packed too
    assert_close(*([x.logprobs, x.ref_logprobs, x.values * live] for x in (packed, plain)), 1e-5)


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
