"""ILQL's rewards per action: where they land, how they are standardised, and the loss that they give."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from dialects import prepared
from support import PAIRS, assert_close, grads_of, nudged, parts, small_config

from rlhf_jax import UserError, train
from rlhf_jax.algorithms.ilql import Returns
from rlhf_jax.data import cache, sources
from rlhf_jax.hf.pretrained import Pretrained

CHAT = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate("abcdef")]
DIALOGUE = {"dialogue": ["a", "bc", "d", "e"]}
TEXT = {"prompt": "a", "completion": "bc"}


def episodes(rows, family="gpt2", response=100):
    return prepared(Pretrained(f"tiny-random:{family}"), rows, kind="episodes", response=response)


def action_rewards(data):
    """Each example's rewards at its actions. It has none elsewhere."""
    assert not any(np.array(x.rewards)[~np.array(x.trained[0])].any() for x in data.items)
    return [np.array(x.rewards)[x.trained[0]].tolist() for x in data.items]


def standardised(rows, **options):
    """Each example's rewards, with its score at the last token."""
    data = episodes(rows, **options)
    trainer = SimpleNamespace(
        data=SimpleNamespace(training_rows=lambda: data), rewards=SimpleNamespace(functions=())
    )
    batch = Returns(trainer)(data.batch(range(len(data))))
    rewards = batch.token_scores
    rewards[np.arange(len(data)), 0, data.index["response"] - 1] += batch.scores[:, 0]
    return rewards[:, 0]


@pytest.mark.parametrize(
    ("row", "reward", "options", "expected"),
    [
        (TEXT, [1, 2, 4], {}, [[1, 2, 4]]),
        (TEXT, np.array([1, 2, 4], np.float32), {}, [[1, 2, 4]]),
        (TEXT, [1, 2, 4], {"response": 2}, [[1, 6]]),
        ({"text": "a"}, (1, 2), {}, [[1, 2]]),
        ({"input_ids": [1, 2, 3, 4], "prompt_length": 2}, [1, 2], {}, [[1, 2]]),
        (DIALOGUE, [1, 2], {}, [[0, 1, 0, 2]]),
        (DIALOGUE, [[1, 2], 4], {}, [[1, 2, 0, 4]]),
        (DIALOGUE, [1, 2], {"response": 3}, [[0, 3]]),  # it is cut in the other speaker's turn
        (DIALOGUE, [1, 2], {"family": "t5"}, [[0, 0, 3], [0, 2]]),
        ({"dialogue": ["a", "b", "", "c"]}, [1, 2], {}, [[1, 0, 2]]),
        ({"messages": CHAT}, [1, 2, 4], {}, [[0, 0, 1, 0, 0, 2, 0, 0, 4]]),
        ({"messages": CHAT}, [1, 2, 4], {"response": 30}, [[0, 0, 1, 0, 0, 6], [0, 0, 4]]),
        ({"messages": CHAT}, [1, 2, 4], {"response": 2}, [[0, 7], [0, 6], [0, 4]]),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]}, [1, 2], {}, [[0, 0, 1, 0, 0, 2]]),
        ({"prompt": CHAT[:3], "completion": "d"}, [[1, 2, 4]], {}, [[1, 2, 4]]),
        ({"text": "ab " * 50_000}, [1] * 150_001, {"response": 2}, [[1, 150_000]]),
    ],
)
def test_where_the_rewards_land(row, reward, options, expected):
    assert action_rewards(episodes([row | {"reward": reward}], **options)) == expected


@pytest.mark.parametrize(
    ("row", "reward", "message"),
    [
        (TEXT, [1, 2], "has 2 entries, but needs 3: one per trained token"),
        (TEXT, [1], "needs 3"),
        (TEXT, [], "needs 3"),
        (TEXT, [1, float("nan"), 2], "holds nan"),
        (TEXT, [1, 10**400, 2], "not a finite number"),
        (TEXT, [1, None, 2], "holds None"),
        (TEXT, [1, "2", 3], "holds '2'"),
        (TEXT, [[1], [2], [3]], r"holds \[1\]"),
        (TEXT, "[1 2 3]", "not valid JSON"),
        (DIALOGUE, [0, 1, 0, 2], "has 4 entries, but needs 2: one per trained reply"),
        (DIALOGUE, [1, [2]], r"`reward\[1\]` has 1 entries, but needs 2"),
        (DIALOGUE, [float("inf"), 1], r"`reward\[0\]` holds inf"),
        ({"dialogue": ["a", "", "b", "c"]}, [1, 2], "empty reply"),
        ({"messages": CHAT}, [1] * 6, "needs 3"),
    ],
)
def test_a_bad_list_is_refused_with_its_row(row, reward, message):
    with pytest.raises(UserError, match=rf"rows\[1\]: .*{message}"):
        episodes([TEXT | {"reward": 1}, row | {"reward": reward}])


def test_lists_are_not_read_for_pairs_bare_prompts_or_other_methods(caplog):
    data = episodes([PAIRS[0] | {"reward": [1]}, {"prompt": "a", "reward": [1]}])
    assert [x.rewards for x in data.items] == [None] * 3 and "`reward` is not used" in caplog.text
    model = Pretrained("tiny-random:gpt2")
    assert prepared(model, [TEXT | {"reward": [1]}], kind="demonstrations")[0].rewards is None


def test_a_csv_file_through_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    (path := tmp_path / "rows.csv").write_text('prompt,completion,reward\na,bc,"[1, -0.5, 2]"\n')
    for response, expected in ((3, [1, -0.5, 2]), (2, [1, 1.5]), (3, [1, -0.5, 2])):
        data = episodes(sources.open_source(path), response=response)
        assert isinstance(data.items, cache.CachedExamples) and action_rewards(data) == [expected]


def test_the_fingerprint_covers_every_reward():
    rewards = np.zeros((2, 2001))
    rewards[1, 1000] = 1
    rows = [{"text": "a" * 2000, "reward": x} for x in rewards]
    assert len({episodes([row], response=3000).fingerprint() for row in rows}) == 2


def test_scalar_rows_keep_the_released_fingerprint():
    rows = [row | {"reward": 1.5} for row in (TEXT, DIALOGUE, {"messages": CHAT}, {"input_ids": [1, 2]})]
    assert episodes(rows, response=30).fingerprint() == "ea802da87ccbbe8e"


@pytest.mark.parametrize("options", [{}, {"response": 2}, {"family": "t5"}])
def test_a_list_that_is_zero_before_its_end_equals_a_scalar(options):
    rows = [(TEXT, [0, 0, 3]), (DIALOGUE, [0, -1]), ({"messages": CHAT}, [0, 0, 7])]
    scalars = standardised([row | {"reward": x[-1]} for row, x in rows], **options)
    assert_close(standardised([row | {"reward": x} for row, x in rows], **options), scalars, 1e-6)


def test_returns_that_differ_only_by_rounding_do_not_scale_the_rewards():
    rows = [TEXT | {"reward": np.float32(x)} for x in ([0.1, 0.2, 0], [0.3, 0, 0])]
    assert_close(standardised(rows), np.array([[0.1, 0.2, -0.3], [0.3, 0, -0.3]]), 1e-6)


@pytest.mark.slow
def test_the_q_loss_by_hand_packed_and_on_a_mesh():
    long = {"prompt": "a" * 200, "completion": "b" * 199, "reward": 2}
    rows = [TEXT | {"reward": [1, -2, 4]}, DIALOGUE | {"reward": [5, -1]}, TEXT | {"reward": -3}, long]
    rewards, returns = [[1, -2, 4], [0, 5, 0, -1], [0, 0, -3], [0] * 199 + [2]], np.array([3, 4, -3, 2])
    lengths = {"max_prompt_length": 200, "max_completion_length": 200}
    with parts(rows, algorithm="ilql", ilql={"gamma": 0.5}, data=lengths, mesh={"data": 2}) as p:
        trained, batch = nudged(p.state.trained, 0.1), p.collect().batch

        def heads(trained, batch):
            now = p.trainer.forward(p.frozen, trained, batch)
            return now.q, now.values, batch.mask

        q, values, mask = jax.device_get(jax.jit(heads)(trained, batch))
        losses = [grads_of(p, trained, batch, size)[1]["loss/q"] for size in (64, 1)]
    errors = []
    for i, own in enumerate(rewards):
        targets = np.array(own) / returns.std(ddof=1)
        targets += np.append(0.5 * values[i][mask[i]][1:], -returns.mean() / returns.std(ddof=1))
        errors += ((q[i][mask[i]] - targets[:, None]) ** 2).sum(-1).tolist()
    assert losses == pytest.approx([np.mean(errors)] * 2, rel=1e-4)


@pytest.mark.slow
def test_a_run_validates_on_lists(tmp_path):
    rows = [TEXT | {"reward": [1, -2, 4]}, DIALOGUE | {"reward": [5, -6]}]
    summary = train(small_config("ilql"), tmp_path, train_data=rows, validation_data=rows).summary
    targets = np.array([1, -2, 4 - 1, 0, 5, 0, -6 - 1]) / np.std([3, -1], ddof=1)  # new heads give 0
    assert summary["before"]["loss/q"] == pytest.approx(2 * np.mean(targets**2), rel=1e-4)
