"""ILQL: its data, losses, targets, guided sampling and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PAIRS, assert_close, assert_equal, grads_of, lines, nudged, parts, small_config, updated

from rlhf_jax import Policy, UserError, evaluate, load_config, losses, train
from rlhf_jax.algorithms.ilql import apply_head, q_heads_in
from rlhf_jax.run import modes
from rlhf_jax.run.prepare import set_up
from rlhf_jax.run.session import session
from rlhf_jax.tasks import randomwalks

CHAT = [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "abcd", strict=True)]


def episodes(rows, **overrides):
    """Each example's prompt, its response with others' tokens as `_`, and its return."""
    config = small_config("ilql", **overrides)
    with session(config):
        run = set_up(config, {"train": rows}, "train")
        data, decode = run.data.splits["train"], run.networks.source.tokenizer.decode
        returns = run.trainer.experience(data.batch(range(len(data)))).scores[:, 0]
    shown = [
        (
            decode(x.prompt),
            "".join(decode([i]) if on else "_" for i, on in zip(*x.responses, *x.trained, strict=True)),
        )
        for x in data.items
    ]
    return shown, returns.tolist()


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, ("<eos>", "ab<eos>")),
        ({"prompt": "ab", "completion": "c"}, ("ab", "c<eos>")),  # no token of the prompt is an action
        ({"dialogue": ["a", "b", "cc", "d"]}, ("a", "b__d<eos>")),
        ({"messages": CHAT}, ("User: a\n\nAssistant:", f" b<eos>{'_' * 21} d<eos>")),
        ({"input_ids": [64, 65, 66]}, ("a", "bc")),
        ({"input_ids": [64, 65, 66], "prompt_length": 2}, ("ab", "c")),
    ],
)
def test_layouts_and_a_single_return_of_0(row, expected):
    assert episodes([row | {"reward": 7}]) == ([expected], [0.0])


def test_a_seq2seq_model_gets_a_dialogue_a_reply_at_a_time():
    shown, _ = episodes([{"dialogue": list("abcd"), "reward": 1}], model={"name": "tiny-random:t5"})
    assert shown == [("a<eos>", "b<eos>"), ("abc<eos>", "d<eos>")]


def test_texts_come_before_leftover_ids():
    row = {"prompt": "ab", "completion": "c", "input_ids": [1, 2, 3], "reward": 1}
    assert episodes([row])[0] == [("ab", "c<eos>")]


@pytest.mark.parametrize("layout", ["dialogue", "input_ids"])
def test_validation_is_split_off_and_generation_has_its_prompts(layout):
    forms = {"dialogue": lambda i: {"dialogue": [str(i), "b", "c", "d"]}}
    forms["input_ids"] = lambda i: {"input_ids": [1, i, 3], "prompt_length": 2}
    rows = [forms[layout](i) | {"reward": i} for i in range(9)]
    config = small_config("ilql", data={"validation": None}, ilql={"forbidden": np.eye(264, dtype=bool)})
    with session(config):
        validated, generated = (
            set_up(config, {"train": rows, "validation": None}, purpose).data.splits["validation"]
            for purpose in ("train", "generate")
        )
        with pytest.raises(UserError, match="no `prompt_length`"):
            set_up(config, {"validation": [{"input_ids": [1, 2]}]}, "generate")
    assert len(validated) == 1 and validated[0].prompt == generated[0].prompt


def test_a_long_answer_is_cut_and_keeps_its_context():
    row = {"prompt": "abc", "completion": "x" * 100, "reward": 1}
    assert episodes([row], data={"max_completion_length": 13})[0] == [("abc", "x" * 13)]


def test_returns_come_from_pairs_rewards_functions_and_labels():
    half = pytest.approx([0.5**0.5, -(0.5**0.5)])
    assert episodes(PAIRS[:1]) == ([("ab0", "u<eos>"), ("ab0", "9<eos>")], half)
    rows = [
        {"prompt": "a", "completion": "1", "label": True},
        {"prompt": "a", "completion": "bc", "label": False},
    ]
    assert episodes(rows)[1] == half
    scored = {"reward": {"functions": "support:letters"}}
    assert episodes(rows, **scored)[1][::-1] == half
    assert episodes([rows[0] | {"reward": 9}, rows[1]], **scored)[1] == half


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "needs a return"),
        ({"text": "a", "reward": "good"}, "needs a return"),
        ({"text": "a", "reward": float("nan")}, "needs a return"),
        ({"prompt": "a", "reward": 1}, "no completion"),
        ({"input_ids": [1, 999], "reward": 1}, "token ids below 264"),
        ({"input_ids": [1, 2], "prompt_length": 0, "reward": 1}, "from 1 to 2"),
        ({"dialogue": ["a", "b", "c"], "reward": 1}, "to a last reply"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"data\.train.*1.*{message}"):
        train(small_config("ilql"), tmp_path, train_data=[{"text": "b", "reward": 0}, row])


def test_the_next_state_lies_past_the_other_speakers_turn():
    mask = jnp.array([True, False, False, True, False])
    values, q = jnp.array([9, jnp.nan, 9, 4, jnp.nan]), jnp.array([[1.0], [jnp.nan], [9], [2], [9]])
    loss = losses.ilql_q_loss(q, values, jnp.array([0, 0, 0, 5, 0]), mask, gamma=0.5)
    assert loss.tolist() == [(1 - 0.5 * 4) ** 2, 0, 0, (2 - 5) ** 2, 0]


def test_rows_of_one_action_do_not_broadcast():
    q, mask = jnp.array([[[1.0]], [[2.0]]]), jnp.ones((2, 1), bool)
    assert losses.ilql_q_loss(q, jnp.ones((2, 1)), jnp.array([[0.0], [5.0]]), mask).tolist() == [[1], [9]]
    assert losses.ilql_value_loss(jnp.array([[0.0], [4.0]]), q, mask, tau=0.75).tolist() == [[0.75], [1]]


def test_cloning_weighs_by_advantage_without_a_gradient_into_it():
    def loss(gains):
        return losses.cloning_loss(jnp.array([-1.0, -2.0]), jnp.array([True, True]), gains, beta=2.0)

    assert loss(jnp.array([0.5, 1e9])).tolist() == pytest.approx([np.e, 2 * np.exp(20)])
    assert not jax.jacobian(loss)(jnp.zeros(2)).any()


def test_a_start_with_no_short_path_is_left_out_and_an_illegal_step_fails():
    edges = np.zeros((21, 21), bool)
    edges[[0, 1, 2], [0, 0, 2]] = True
    graph = randomwalks.Graph(edges, [])
    assert [graph.optimality(path) for path in ([1, 0], [1, 2, 0], [1, 99, 0], [2, 2])] == [1, 0, 0, None]


@pytest.mark.slow
def test_targets_get_no_gradient_and_sync_to_the_exact_blend_on_a_mesh():
    with parts(
        PAIRS,
        algorithm="ilql",
        mesh={"data": 2, "fsdp": 2},
        ilql={"sync_every": 2},
        optimizer={"weight_decay": 0.1},
    ) as p:
        state, batch = p.state.replace(trained=nudged(p.state.trained)), p.collect().batch
        early, due = (updated(p, batch, state.replace(step=jnp.int32(n)))[0] for n in (0, 1))
    assert "target" not in str(jax.tree.structure(state.opt_state))
    assert_equal(early.trained["target"], state.trained["target"])
    heads = q_heads_in(due.trained["critic"]["head"])
    assert_close(
        due.trained["target"], jax.tree.map(lambda a, b: (a + b) / 2, heads, state.trained["target"]), 1e-6
    )


@pytest.mark.slow
def test_q_at_the_actions_is_the_whole_heads_and_chunks_and_microbatches_change_nothing():
    with parts(PAIRS, algorithm="ilql", ilql={"cloning_beta": 1.0}, train={"logits_chunk": 8}) as p:
        trained, batch = nudged(p.state.trained, 0.1), p.collect().batch
        assert_close(grads_of(p, trained, batch, 1), grads_of(p, trained, batch))
        now = p.trainer.forward(p.frozen, trained, batch)
        last = now.final_hidden("critic")
        assert_close(now.final_values, apply_head(trained["critic"]["head"], last)[..., 0])
        hidden, tokens = np.asarray(now.hidden()), batch.sequences.response[..., None]
        for i, name in enumerate(("q_0", "q_1")):
            own, target = (
                np.maximum(hidden @ x["pool"]["weight"].T + x["pool"]["bias"], 0) @ x["score"]["weight"].T
                + x["score"]["bias"]
                for x in (trained["critic"]["head"][name], trained["target"][name])
            )
            assert_close(now.q[..., i], np.take_along_axis(own, tokens, -1)[..., 0])
            assert_close(now.target_q[..., i], np.take_along_axis(target, tokens, -1)[..., 0])
            assert_close(now.q_logsumexp[..., i], np.log(np.exp(own).sum(-1)))


def hops(completion_ids, **_):
    return list(map(len, completion_ids))


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    config = load_config(
        "configs/ilql_randomwalks.py:tiny",
        train={"steps": 150, "batch_size": 100, "checkpoint_every": 0},
        optimizer={"learning_rate": 1e-2},
        evaluation={"responses_per_prompt": 4},
        mesh={"data": 1},
        log={"quiet": True},
    )
    return config, train(config, tmp_path_factory.mktemp("walks"), metrics=hops)


@pytest.mark.slow
def test_guidance_finds_shorter_walks_than_cloning(walks):
    after = walks[1].summary["after"]
    assert (
        after["optimality"] > 0.85 and after["beta=0/optimality"] < 0.7 and after["hops"] == after["length"]
    )


@pytest.mark.slow
def test_the_export_samples_as_the_run_did(walks, tmp_path, caplog):
    config, result = walks
    starts, opened = [[i] for i in range(1, 21)], Policy.from_pretrained(result.workdir / "export", top_k=10)
    for beta in ({}, {"beta": 0.0}):
        ours, theirs = (
            policy.sample(starts, sample_len=9, key=0, **beta) for policy in (result.policy, opened)
        )
        assert_equal(ours.tokens, theirs.tokens)
        assert_close((ours.logprobs, ours.values), (theirs.logprobs, theirs.values))
        paths = [
            start + row[row >= 0].tolist() for start, row in zip(starts, theirs.tokens[:, 0], strict=True)
        ]
        assert all(randomwalks.graph().edges[path[:-1], path[1:]].all() for path in paths)
        assert (np.mean([randomwalks.graph().optimality(path) for path in paths]) > 0.8) == (not beta)
    with jax.log_compiles():
        opened.sample(starts, sample_len=9, key=0, beta=3.0)
    assert "Compiling" not in caplog.text  # one program serves every beta

    exported = type(config)(config.to_dict())
    exported.model.name = str(result.workdir / "export")
    exported.ilql.update(beta=None, forbidden=None)  # which the export knows
    modes.export(exported, tmp_path / "again")
    exported.model.name = str(tmp_path / "again" / "export")
    modes.generate(config, result.workdir)
    modes.generate(exported, tmp_path)
    assert lines(tmp_path / "generations.jsonl") == lines(result.workdir / "generations.jsonl")
    exported.ilql.q_heads = 1
    with pytest.raises(UserError, match=r"Set ilql\.q_heads"):
        modes.generate(exported, tmp_path)
    assert evaluate(config, result.workdir)["optimality"] == result.summary["after"]["optimality"]


@pytest.mark.parametrize(
    ("lam", "targets"), [(0, [11, 17, 3]), (0.5, [8.5625, 10.25, 3]), (1, [2.75, 3.5, 3])]
)
def test_lambda_returns_by_hand(lam, targets):
    """Slot 1 is another speaker's. At 0.5: 10.25 = 2 + (30 + 3) / 4, and 8.5625 = 1 + (20 + 10.25) / 4."""
    mask, values, rewards = np.array([[1, 0, 1, 1], [10, 99, 20, 30], [1, 99, 2, 3]], np.float32)
    loss = losses.ilql_q_loss(np.zeros((4, 1)), values, rewards, mask > 0, gamma=0.5, lam=lam)
    assert_close(loss, np.insert(np.square(targets), 1, 0))


@pytest.mark.slow
def test_standardized_tied_heads_by_hand_and_through_an_export(tmp_path):
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "reward": x["level"]} for x in PAIRS]
    settings = {"ilql.standardize": True, "ilql.tied": True, "ilql.lam": 0.5}
    result = train(small_config("ilql", **settings), tmp_path, train_data=rows, validation_data=rows[:4])
    head = jax.device_get(result.state.trained["critic"]["head"])
    with parts(rows, algorithm="ilql", **settings) as p:
        batch = p.collect(count=len(rows)).batch
        states = np.asarray(p.trainer.forward(p.frozen, p.state.trained, batch).hidden())[batch.mask]
        now = p.trainer.forward(p.frozen, result.state.trained, batch)
        hidden, q, values = (np.asarray(x)[batch.mask] for x in (now.hidden(), now.q, now.values))
        table = np.asarray(now.params["policy"]["embed"]["tokens"]["weight"])  # also its output layer
    moments = {"mean": states.mean(0), "std": states.std(0) + 1e-3}
    assert_close([head["input"], head["q_1"]["input"]], [moments] * 2)

    def linear(layer, x):
        return x @ layer["weight"].T + layer["bias"]

    def features(own):
        return np.maximum(linear(own["pool"], (hidden - moments["mean"]) / moments["std"]), 0)

    x, tokens = features(head["q_1"]), np.asarray(batch.sequences.response)[batch.mask]
    directions = (table - table.mean(0))[tokens]
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    shared, own = linear(head["q_1"]["score"], x)[:, 0], (linear(head["q_1"]["tied"], x) * directions).sum(-1)
    assert min(abs(shared).max(), abs(own).max()) > 1e-3
    assert_close(q[:, 1], shared + own)
    assert_close(values, linear(head["score"], features(head))[:, 0])
    ours, opened = (
        x.sample(["ab"], sample_len=5, key=0, beta=20, stop_tokens=())
        for x in (result.policy, Policy.from_pretrained(tmp_path / "export"))
    )
    assert_close((ours.logprobs, ours.values), (opened.logprobs, opened.values))
