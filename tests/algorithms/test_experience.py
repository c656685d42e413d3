"""Coati's API and method: experience, its makers, the buffer, the critic and the pretraining mix."""

import dataclasses
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_close, assert_equal, letters, lines, nudged, parts, train

from rlhf_jax import DefaultExperienceMaker, Experience, ExperienceMaker, Policy, ReplayBuffer, UserError
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.core.customize import MakerStep
from rlhf_jax.core.update import minibatches_of

TEXTS = [{"text": "abcdefghijkl"[: 3 + i]} for i in range(9)]


def experience(prompts, responses):
    """Its log-probs are minus its tokens, and its scores its first tokens."""
    s = Sequences.from_lists(prompts, responses)
    return Experience(s, logprobs=-1.0 * s.response, scores=1.0 * s.response[..., 0])


def test_the_buffer_joins_lengths_and_keeps_actions_aligned():
    buffer = ReplayBuffer()
    buffer.append(experience([[1]], [[[10, 11, 0], [20]]]))  # a last token may be the pad id
    buffer.append(experience([[2, 3, 4]], [[[30, 31]]]))
    flat = buffer.sample(3).flat
    flat = jax.tree.map(lambda x: np.asarray(x)[np.argsort(flat.reward)], flat)
    assert flat.sequences.tolist() == [[0, 0, 1, 10, 11, 0], [0, 0, 1, 20, 0, 0], [2, 3, 4, 30, 31, 0]]
    assert flat.attention_mask.tolist() == [[0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0]]
    assert_equal(
        (flat.action_log_probs, flat.action_mask), (-flat.sequences[:, 3:], flat.attention_mask[:, 3:])
    )


def test_the_buffer_drops_the_oldest_and_draws_without_replacement():
    buffer = ReplayBuffer(limit=5)
    for start in (0, 4):
        buffer.append(experience([[1]] * 4, [[[start + i]] for i in range(4)]))
    passes = [[x for batch in buffer.batches(2) for x in batch.scores[:, 0].tolist()] for _ in range(3)]
    assert all(sorted(seen) == [3, 4, 5, 6, 7] for seen in passes) and passes[0] != passes[1]
    with pytest.raises(UserError, match="6 rows cannot be drawn from the 5"):
        buffer.sample(6)
    with pytest.raises(UserError, match="other fields"):
        buffer.append(experience([[1]], [[[1]]]).replace(scores=None))
    buffer.clear()
    assert not len(buffer)


def test_experience_moves_between_host_and_device():
    host, device = experience([[1]], [[[2]]]).to_host(), jax.devices()[-1]
    assert all(type(x) is np.ndarray for x in jax.tree.leaves(host))
    assert all(x.devices() == {device} for x in jax.tree.leaves(host.to_device(device)))


@pytest.mark.slow
def test_the_default_maker_uses_all_four_models():
    names = "tiny-random:gpt2", "tiny-random:gpt_neox", "tiny-random:llama"
    maker = DefaultExperienceMaker(
        names[0], letters, critic=names[1], initial_model=names[2], kl_coef=0.5, max_new_tokens=4
    )
    prompts = ["ab", "cdefg"]
    flat = (
        maker.make_experience(maker.trained, ["ab", [66, 67, 68, 69, 70]], jax.random.key(0)).to_host().flat
    )
    tokens = np.where(flat.action_mask, flat.sequences[:, -4:], -1)
    policy = Policy.from_pretrained(names[0], critic=names[1], reference=names[2])
    seen = policy.eval(prompts, tokens[:, None])
    d = (seen.ref_logprobs - seen.logprobs)[:, 0]
    scores = letters([policy.tokenizer.decode(row[row >= 0], skip_special_tokens=True) for row in tokens])
    reward = scores - 0.5 * (np.exp(d) - 1 - d).sum(-1) / flat.action_mask.sum(-1)
    assert_close((flat.reward, flat.advantages), (reward, reward - seen.values[:, 0, 0]))
    assert np.abs(d).max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("reads", [False, True])
def test_the_critic_reads_the_response_only_if_asked(reads):
    with parts(algorithm="coati", coati={"critic_reads_response": reads}) as p:
        trained = nudged(p.state.trained)
        batch = p.collect(p.state.replace(trained=trained)).batch
        loss, _ = p.trainer.terms["value"].fn(p.trainer.forward(p.frozen, trained, batch), batch)
    assert (np.ptp(batch.values, axis=1).max() > 1e-3) == reads
    assert_close(loss, 0.5 * batch.advantages**2)


@pytest.mark.slow
def test_a_maker_replaces_the_trainers_own(tmp_path):
    @dataclasses.dataclass
    class Indifferent(ExperienceMaker):
        own: ExperienceMaker

        def make_experience(self, trained, prompts, key):
            made = self.own.make_experience(trained, prompts, key)
            return made.replace(advantages=jnp.zeros_like(made.advantages))

    train(tmp_path, {"experience_maker": Indifferent}, algorithm="coati")
    assert all(row["loss/policy"] == 0 < row["reward"] for row in lines(tmp_path / "metrics.jsonl"))
    with pytest.raises(UserError, match="must make an ExperienceMaker"):
        train(tmp_path / "other", {"experience_maker": lambda own: None}, algorithm="coati")


@pytest.mark.slow
def test_a_step_with_a_maker_keeps_no_batch_alive():
    step = MakerStep(lambda own: own)
    with parts(algorithm="coati") as p:
        result = step(p.trainer, p.frozen, p.state, p.data.batch(range(4)), jax.random.key(0))
    advantages = weakref.ref(result.batch.advantages)
    del result
    gc.collect()
    assert advantages() is None


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["coati", "grpo"])
def test_the_pretraining_mix_is_a_convex_sum_on_fresh_texts(tmp_path, algorithm):
    (path := tmp_path / "texts.txt").write_text("\n".join(row["text"] for row in TEXTS))
    settings = {"pretraining": {"data": path, "coef": 0.75, "batch_size": 3}, algorithm: {"epochs": 3}}
    settings |= {"coati.value_coef": 0.1} if algorithm == "coati" else {}
    with parts(algorithm=algorithm, **settings) as p:
        minibatches = minibatches_of(p.trainer, p.collect().batch, jax.random.key(0), 0)
        lengths = [x.mixed[0].sequences.response_mask.sum(-1) for x in minibatches]
    assert sorted(np.ravel(lengths)) == [len(row["text"]) + 1 for row in TEXTS]

    train(tmp_path / "run", algorithm=algorithm, **settings)
    metrics = lines(tmp_path / "run" / "metrics.jsonl")
    for row in metrics:
        own = row["loss/policy"] + 0.02 * row.get("loss/kl", 0)
        expected = 0.25 * own + 0.75 * row["loss/pretraining"] + 0.1 * row.get("loss/value", 0)
        assert row["loss"] == pytest.approx(expected, abs=1e-5)
    assert metrics[-1]["loss/pretraining"] < metrics[0]["loss/pretraining"] - 0.1


@pytest.mark.slow
def test_the_loop_in_the_manual_learns(capsys):
    page = (ROOT / "docs" / "api.md").read_text().partition("## Experience")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len([line for line in code.splitlines() if line]) <= 30
    exec(code, {})
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[-1] > rewards[0] + 0.3
