"""Mixtures of data sources, and the order in which training draws their rows."""

import dataclasses
import json
import re
from collections import Counter

import numpy as np
import pytest
from support import (
    PAIRS,
    PROMPTS,
    assert_equal,
    letters,
    lines,
    small_config,
    timeless_metrics,
    train,
    write_lines,
)

import rlhf_jax
from rlhf_jax import Mixture, UserError
from rlhf_jax.data.order import Order, parse_weights, recorded
from rlhf_jax.main import main
from rlhf_jax.run.arguments import with_arguments
from rlhf_jax.run.prepare import prepare

# The sources have different columns. `level` is numeric in only one of them.
EASY, HARD = PROMPTS[:5], [{"prompt": row["prompt"], "tag": "x"} for row in PROMPTS[5:]]
SOURCES = {"easy": EASY, "hard": HARD}


def prepared(train_data, validation_data=None, algorithm="grpo", **settings):
    data = {"train_data": train_data, "validation_data": validation_data}
    return prepare(*with_arguments(small_config(algorithm, **settings), data))


def batches(train_data, steps, batch_size=4, **settings):
    """The prompts of each step's batch."""
    data = prepared(train_data, EASY, **settings).data
    indices = [data.order.indices(batch_size, 0, step) for step in range(steps)]
    return [[row["prompt"] for row in data.splits["train"].batch(x).rows] for x in indices]


def prompts_of(rows):
    return [row["prompt"] for row in rows]


def test_batches_have_the_shares_and_each_source_goes_through_its_own_epochs():
    drawn = batches(Mixture(SOURCES | {"unused": ["?"]}, {"hard": 0.3, "easy": 0.7, "unused": 0}), 200)
    easy = [[x for x in batch if x in prompts_of(EASY)] for batch in drawn]
    assert {len(x) for x in easy} == {2, 3} and abs(sum(map(len, easy)) - 0.7 * 800) <= 2
    for rows in SOURCES.values():
        stream = [x for batch in drawn for x in batch if x in prompts_of(rows)]
        epochs = [stream[i : i + len(rows)] for i in range(0, 10 * len(rows), len(rows))]
        assert all(sorted(x) == sorted(prompts_of(rows)) for x in epochs) and len(set(map(tuple, epochs))) > 5
    assert not any("?" in batch for batch in drawn)


def test_a_rare_source_gets_its_share_of_small_batches():
    order = Order({"a": 10, "b": 10}, parse_weights(["a=1", "b=99"]))
    assert sum((order.indices(2, 0, step) < 10).sum() for step in range(1000)) == pytest.approx(20, abs=2)


def test_weights_follow_a_schedule():
    mixture = Mixture(SOURCES, [{2: 4, 6: 0}, {6: 4, 2: 0}])
    drawn = batches(mixture, 8)
    assert [sum(x in prompts_of(HARD) for x in batch) for batch in drawn] == [0, 0, 0, 1, 2, 3, 4, 4]
    assert batches(Mixture(SOURCES), 8, **{"data.weights": ("easy=4@2:0@6", "hard=0@2:4@6")}) == drawn
    # The extra prompts of dynamic sampling follow the weights too.
    order, random = prepared(mixture, EASY).data.order, np.random.RandomState(0)
    shares = [(order.random_indices(random, 4000, step) >= len(EASY)).mean() for step in (0, 3, 9)]
    assert shares == pytest.approx([0, 0.25, 1], abs=0.02)


def test_without_weights_the_sources_are_one_data_set():
    expected = np.concatenate([np.random.RandomState([0, epoch]).permutation(13) for epoch in (0, 1)])
    expected = [[PROMPTS[i]["prompt"] for i in batch] for batch in expected[:24].reshape(6, 4)]
    assert batches(Mixture(SOURCES), 6) == batches(PROMPTS, 6) == expected


def test_the_order_may_be_the_files():
    in_order = {"data.shuffle": False}
    assert np.ravel(batches(Mixture(SOURCES), 4, **in_order)).tolist() == prompts_of(PROMPTS * 2)[:16]
    drawn = batches(Mixture(SOURCES, [1, 1]), 3, **in_order)
    assert drawn == [prompts_of((EASY * 2)[i : i + 2] + HARD[i : i + 2]) for i in (0, 2, 4)]


def test_uninformative_prompts_are_drawn_less_often_and_the_shares_stay():
    order = Order({"a": 4, "b": 2}, parse_weights(["a=1", "b=1"]), uninformative_weight=0.2)
    solved = np.array([[1, 1], [0, 0], [0, 1], [1, np.nan], [1, 1], [0, 0]])
    history = recorded(np.zeros(6, np.uint32), np.arange(6), solved)
    counts = np.bincount(np.concatenate([order.indices(200, 0, step, history, 1) for step in range(200)]))
    assert counts[:4].sum() == counts[4:].sum()
    assert counts / 20_000 == pytest.approx([1 / 12, 1 / 12, 5 / 12, 5 / 12, 0.5, 0.5], abs=0.01)
    assert (recorded(history, np.array([0]), np.array([[0, 1]])) & 1).tolist() == [0, 1, 0, 0, 1, 1]


def test_a_batch_is_the_same_from_the_state_of_any_step_within_the_delay():
    order, rng = Order({"": 9}, uninformative_weight=0.1, delay=3), np.random.default_rng(0)
    histories, changed = [np.zeros(9, np.uint32)], 0
    for step in range(60):
        drawn = [order.indices(4, 0, step, histories[step - age], age) for age in range(min(step, 3) + 1)]
        assert all(np.array_equal(x, drawn[0]) for x in drawn)
        changed += not np.array_equal(drawn[0], dataclasses.replace(order, delay=1).indices(4, 0, step))
        histories.append(recorded(histories[-1], drawn[0], rng.integers(0, 2, (4, 2))))
    assert changed > 30


def test_sources_may_have_other_columns_and_each_is_held_out_under_its_name():
    other = [{"query": row["prompt"], "tag": "x"} for row in PROMPTS[3:]]  # two prompts are also in `easy`
    settings = {"data.columns": ("prompt=query",), "data.validation_fraction": 0.4, "evaluation.max_rows": 9}
    training, validation = prepared(Mixture({"easy": EASY, "other": other}), **settings).data.splits.values()
    assert list(validation.sets) == ["easy", "other"] and not validation.count_also_in(training)
    assert [len(x) + len(training.sets[name]) for name, x in validation.sets.items()] == [5, 10]
    batch = validation.sets["easy"].batch([0])
    assert (
        batch.rows[0]["tag"] is None and not batch.numbers and batch.where[0].startswith("data.train.easy[")
    )


@pytest.mark.parametrize(("name", "lower"), [("easy/loss", True), ("easy/accuracy", False)])
def test_the_direction_of_a_sets_metric_follows_from_its_name(name, lower):
    sets, evaluation = (
        Mixture({"easy": PAIRS[:3], "b": PAIRS}),
        {"every": 1, "best_metric": name, "max_rows": 4},
    )
    run = prepared(PAIRS, sets, "dpo", evaluation=evaluation)
    assert run.loop.selection.lower_is_better == lower and len(run.data.splits["validation"]) == 3 + 4


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lambda: Mixture([EASY, HARD]), {}, "dict of names"),
        (lambda: Mixture({"a/b": EASY}), {}, "source named 'a/b'"),
        (lambda: Mixture(SOURCES, {"easy": 1}), {}, "1 weights for 2 sources"),
        (
            lambda: Mixture(SOURCES, {"easy": 1, "had": 1}),
            {},
            "names easy, had, but data.train has easy, hard",
        ),
        (lambda: Mixture(SOURCES, [1, -1]), {}, "'hard=-1'"),
        (lambda: Mixture(SOURCES, [1, lambda step: 1]), {}, "weights at rising steps"),
        (lambda: Mixture(SOURCES, [0, {0: 1, 7: 0}]), {}, "weight of 0 at step 7"),
        (lambda: Mixture(SOURCES | {"one": ["?"]}), {}, "too few prompts in one"),
        (lambda: Mixture(SOURCES), {"data.columns": ("answer=gold",)}, "names `gold`, but no source"),
        (lambda: "mix:a.jsonl,b.jsonl", {}, "is no mixture"),
        (lambda: "mix:a=absent.jsonl", {}, "no file absent.jsonl"),
        (lambda: PROMPTS, {"data.weights": ("a=1",)}, "it is no mixture"),
        (lambda: PROMPTS, {"data.uninformative_weight": 0.5, "reward.solved_by": "x"}, "has: letters"),
        (lambda: PAIRS, {"data.uninformative_weight": 0.5, "algorithm": "dpo"}, "does not read it"),
    ],
)
def test_a_mistake_is_named(data, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        rlhf_jax.check(small_config(**{"algorithm": "grpo"} | settings), train_data=data())


def long_enough(prompts, completions):
    """Solves no prompt that ends in 0 or 1, every one that ends in 2 or 3, and the others now and then."""
    pairs = zip(prompts, completions, strict=True)
    return [float(x[-1] in "23" if x[-1] in "0123" else len(text) > 3) for x, text in pairs]


@pytest.mark.slow
def test_all_of_it_resumes_exactly_and_can_be_branched(tmp_path):
    def run(name, steps, hooks=None, **more):
        data = {"train_data": Mixture(SOURCES, [2, {0: 0, 6: 2}]), "validation_data": Mixture(SOURCES)}
        settings = {"data.uninformative_weight": 0.01, "train.steps": steps, "log.samples_every": 1}
        settings |= {"optimizer.schedule": "constant", "algorithm": "grpo"}
        return train(tmp_path / name, data | {"rewards": long_enough} | (hooks or {}), **settings | more)

    whole = run("whole", 12)
    for steps in (3, 4, 12):
        resumed = run("resumed", steps)
    assert_equal(resumed.state, whole.state)
    assert timeless_metrics(resumed.workdir) == timeless_metrics(whole.workdir)
    samples = lines(whole.workdir / "samples.jsonl")
    assert samples == lines(resumed.workdir / "samples.jsonl")

    last_rewards = {
        x["prompt"]: {x["reward"], y["reward"]} for x, y in zip(samples[::2], samples[1::2], strict=True)
    }
    expected = [len(last_rewards.get(x, ())) == 1 for x in prompts_of(PROMPTS)]
    assert (np.asarray(whole.state.history) & 1).tolist() == expected
    assert lines(whole.workdir / "metrics.jsonl")[-1]["uninformative"] == np.mean(expected)
    from_hard = Counter(x["step"] for x in samples[::2] if x["prompt"] in prompts_of(HARD))
    assert [from_hard[step] for step in (1, *range(7, 13))] == [0] + [2] * 6

    plain = run("plain", 13, {"start_from": whole.workdir}, **{"data.uninformative_weight": 1.0})
    fewer = {"train_data": Mixture({"easy": EASY, "hard": HARD[:4]}, [1, 1])}
    assert plain.state.history is None
    for i, parent in enumerate([plain, whole]):
        history = run(
            f"branch{i}", int(parent.state.step) + 1, {"start_from": parent.workdir} | fewer
        ).state.history
        assert history.shape == (9,) and np.asarray(history).max() == 1
    unweighted = run("unweighted", 12, **{"data.uninformative_weight": 1.0})
    drawn = [
        Counter(x["prompt"] for x in lines(run.workdir / "samples.jsonl")) for run in (whole, unweighted)
    ]
    assert drawn[0] != drawn[1]


@pytest.mark.slow
def test_named_sets_get_their_own_results_in_every_mode_of_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, rows in SOURCES.items():
        write_lines(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "config.py").write_text(
        "import support\ndef get_config(): return support.small_config('grpo')"
    )
    mixture = "mix:easy=easy.jsonl,hard=hard.jsonl"
    flags = ["--config=config.py", "--workdir=run", "--config.data.weights=easy=1,hard=0@0:3@2"]
    flags += [f"--config.data.{split}={mixture}" for split in ("train", "validation")]
    for mode in ("check", "plan", "train"):
        assert main([*flags, f"--mode={mode}"]) == 0
    assert main([*flags, "--config.data.weights=easy=1,hard=1"]) == 2
    assert "data.weights was" in capsys.readouterr().err

    workdir = tmp_path / "run"
    summary, rows = (
        json.loads((workdir / "summary.json").read_text()),
        lines(workdir / "predictions/validation-3/rows.jsonl"),
    )
    assert [(x["set"], x["row"]) for x in rows] == [
        (name, i) for name, x in SOURCES.items() for i in range(len(x))
    ]
    for prefix in ("", "easy/", "hard/"):
        rewards = [np.mean(letters(x["completions"])) for x in rows if f"{x['set']}/".startswith(prefix)]
        expected = np.mean(rewards), np.std(rewards, ddof=1) / len(rewards) ** 0.5
        assert [summary["after"][f"{prefix}reward{x}"] for x in ("", "_stderr")] == pytest.approx(expected)
        assert f"{prefix}reward_stderr" in summary["change"]

    monkeypatch.chdir(tmp_path.parent)  # the sources' relative paths are found from elsewhere too
    for mode in ("generate", "evaluate", "export"):
        assert main([f"--workdir={workdir}", f"--mode={mode}"]) == 0
    generated = [(x["set"], x["row"], x["completion"]) for x in lines(workdir / "generations.jsonl")]
    assert generated == [(x["set"], x["row"], text) for x in rows for text in x["completions"]]
    assert json.loads((workdir / "evaluation.json").read_text()) == {"step": 3} | summary["after"]
    alone = rlhf_jax.evaluate(workdir, validation_data=HARD, test_data=Mixture({"again": HARD}))
    assert alone["reward"] == alone["test"]["again/reward"] == summary["after"]["hard/reward"]


@pytest.mark.parametrize("weights", [{3, 1}, "31", 3])
def test_weights_that_are_neither_named_nor_in_order_are_refused(weights):
    with pytest.raises(UserError, match="a dict or a list"):
        Mixture({"a": "a.jsonl", "b": "b.jsonl"}, weights)


def test_a_space_may_follow_the_comma_between_sources():
    assert Mixture.of("mix:a=a.jsonl, b=b, c.jsonl") == Mixture({"a": "a.jsonl", "b": "b, c.jsonl"})
