"""Nothing is cut unless a limit was set, and a limit leaves a chat well formed."""

import json

import jax
import numpy as np
import psutil
import pytest
from dialects import WITH_TOOLS, chat, shown
from support import PAIRS, parts, small_config

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.run.modes import check, plan
from rlhf_jax.run.prepare import prepare
from rlhf_jax.run.session import session

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"name": "clock"}]
HEADER = '<d>{"name": "clock"}<s>Be brief.<eos>\n'
TURNS = [SYSTEM, *chat("first question", "first reply", "second question", "second reply", "third question")]
ALGORITHMS = ("sft", "dpo", "kto", "reward_model", "grpo")
UNTRAINED = {"role": "assistant", "content": "r", "train": False}
QUIET = {"log": {"quiet": True, "tensorboard": False}, "mesh": {"data": 1}, "train": {"batch_size": 2}}


def length(completions):
    return [float(len(x)) for x in completions]


def clock() -> str:
    """Tells the time."""
    return "noon"


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chat.jinja").write_text(WITH_TOOLS)
    return {"model.chat_template": str(tmp_path / "chat.jinja")}


def config_of(algorithm, model="tiny-random:gpt2,n_positions=2048", **fields):
    """The algorithm's defaults, with no recipe."""
    rewards = {"reward.functions": (length,)} if algorithm == "grpo" else {}
    return rlhf_jax.load_config(algorithm=algorithm, model={"name": model}, **QUIET, **rewards, **fields)


@pytest.mark.parametrize(
    ("row", "message", "way_out"),
    [
        ({"instruction": "Who?", "context": "Ann.", "output": "Ann"}, "has a `context`", "input=context"),
        ({"prompt": "q", "completion": "r", "label": 0}, "`label` is 0", "class=label"),
        ({"prompt": "q", "completion": "r", "label": "Bad"}, "`label` is 'Bad'", "class=label"),
        (
            {"prompt": [{"role": "user", "content": "q"}], "completion": [UNTRAINED]},
            "`train` set to false",
            None,
        ),
    ],
)
def test_a_row_that_would_be_trained_wrongly_is_refused_but_for_a_stored_run(row, message, way_out):
    with pytest.raises(UserError, match=rf"\[0\]: .*{message}"):
        seen(config_of("sft"), [row])
    for fields in [{"legacy_tokens": True}] + [{"columns": way_out}] * bool(way_out):
        assert len(seen(config_of("sft", data=fields), [row])) == 1


def prepared_run(config, rows):
    with session(config):
        return prepare(config, {"train": rows})


def seen(config, rows):
    """Each training example as text, with its trained tokens in brackets."""
    run = prepared_run(config, rows)
    examples = run.data.splits["train"]
    return [shown(run.networks.source, examples[i]) for i in range(len(examples))]


def row_for(algorithm, prompt, reply="yes", **columns):
    if algorithm in ("dpo", "reward_model"):
        return {"prompt": prompt, "chosen": chat(reply, first=1), "rejected": chat("no", first=1), **columns}
    return {"prompt": prompt, "completion": chat(reply, first=1), "label": True, **columns}


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_limit_takes_the_oldest_whole_turns(algorithm, template):
    kept = f"{HEADER}<u>second question<eos>\n<a>second reply<eos>\n<u>third question<eos>\n<a>"
    # The first turn has 35 tokens, so this limit has room for most of it.
    config = config_of(
        algorithm, **template, **{"data.max_prompt_length": len(kept.replace("<eos>", ".")) + 33}
    )
    [text] = seen(config, [row_for(algorithm, TURNS, tools=TOOLS)])
    assert text.partition("[")[0] == kept


@pytest.mark.parametrize(("side", "kept"), [("left", "gamma delta"), ("right", "alpha beta")])
def test_a_last_message_that_is_too_long_loses_whole_words(side, kept, template):
    prompt = [*TURNS[:3], *chat("alpha beta gamma delta")]
    rows = [row_for("sft", prompt), row_for("sft", [SYSTEM | {"content": "x" * 40}, *chat("q")])]
    config = config_of("sft", **template, data={"max_prompt_length": 36, "truncation_side": side})
    assert seen(config, rows) == [f"<s>Be brief.<eos>\n<u>{kept}<eos>\n<a>[yes<eos>]"]
    assert prepared_run(config, rows).data.counts()["data.train"]["rows_dropped"] == {
        "its system message, tools and template alone exceed data.max_prompt_length": 1
    }


def test_a_prompt_limit_applies_to_every_reply_of_a_chat(template):
    config = config_of("sft", **template, data={"max_prompt_length": 80})
    assert seen(config, [{"messages": [*TURNS, *chat("done", first=1)]}]) == [
        "<s>Be brief.<eos>\n<u>first question<eos>\n<a>[first reply<eos>]\n"
        "<u>second question<eos>\n<a>[second reply<eos>]",
        "<s>Be brief.<eos>\n<u>second question<eos>\n<a>second reply<eos>\n"
        "<u>third question<eos>\n<a>[done<eos>]",
    ]


def test_a_long_run_of_tool_calls_keeps_the_question_and_the_latest_results(template):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "clock", "arguments": {}}]}
    rounds = [x for hour in "123" for x in (call, {"role": "tool", "content": f"{hour} pm"})]
    config = config_of("sft", **template, data={"max_prompt_length": 50})
    assert seen(config, [row_for("sft", [*chat("When?"), *rounds])]) == [
        "<u>When?<eos>\n<a>clock({})<eos>\n<t>3 pm<eos>\n<a>[yes<eos>]"
    ]


def test_a_policy_cuts_a_chat_as_training_does():
    policy = rlhf_jax.Policy.from_pretrained("tiny-random:gpt2", max_new_tokens=2)
    cut = policy.generate([TURNS], max_prompt_length=60, key=0)
    np.testing.assert_array_equal(cut.logprobs, policy.generate([[SYSTEM, TURNS[-1]]], key=0).logprobs)


def test_an_episode_starts_from_the_turns_that_fit():
    fields = {"environment.tools": (clock,), "model.chat_template": "tools"}
    short = prepared_run(config_of("grpo", **fields), [{"prompt": [SYSTEM, TURNS[-1]]}]).data.splits["train"]
    config = config_of("grpo", **fields, data={"max_prompt_length": short.width + 5})
    cut = prepared_run(config, [{"prompt": TURNS}]).data.splits["train"]
    assert (cut[0].prompt, cut[0].row["prompt"]) == (short[0].prompt, [SYSTEM, TURNS[-1]])


def test_the_tokens_of_earlier_releases_can_be_kept(template):
    config = config_of("sft", **template, data={"max_prompt_length": 12, "legacy_tokens": True})
    assert seen(config, [row_for("sft", TURNS)]) == ["uestion<eos>\n<a>[yes<eos>]"]


def test_kto_drops_rows_that_a_limit_makes_both_good_and_bad():
    completions = {"Let me see: 4": True, "Let me see: 5": False, "Let it be 4": True}
    rows = [{"prompt": "Q", "completion": text, "label": label} for text, label in completions.items()]
    rows += [{"prompt": "Tea?", "completion": "no", "label": label} for label in (True, False)]
    assert seen(config_of("kto"), rows)[:2] == ["Q[Let me see: 4<eos>]", "Q[Let me see: 5<eos>]"]
    config = config_of("kto", data={"max_completion_length": 8})
    assert seen(config, rows) == ["Q[Let it b]", "Tea?[no<eos>]", "Tea?[no<eos>]"]
    assert list(prepared_run(config, rows).data.counts()["data.train"]["rows_dropped"].values()) == [2]


def test_long_completions_and_pretraining_texts_are_whole_by_default(tmp_path):
    text = "Let us think. " * 60 + "It is 4."
    (tmp_path / "rows.csv").write_text(f"prompt,completion\n{text},{text}\n")
    assert seen(config_of("sft"), str(tmp_path / "rows.csv")) == [f"{text}[{text}<eos>]"]
    mix = {"data": written(tmp_path / "texts.jsonl", [{"text": text}]), "coef": 0.1}
    run = prepared_run(config_of("grpo", pretraining=mix), ["a"])
    assert shown(run.networks.source, run.data.others["pretraining.data"][0]) == f"<eos>[{text}<eos>]"


@pytest.mark.parametrize(
    ("algorithm", "model", "size", "message"),
    [
        ("sft", "gpt2,n_positions=512", 510, "510 tokens and a completion of 3 .* 512 positions"),
        ("grpo", "gpt2,n_positions=2048", 2040, "generation.max_new_tokens = .* 2,048 positions"),
        ("sft", "bart", 1024, "1,024 positions for a prompt"),
        ("sft", "t5", 3_000_000, "65,536 positions for a prompt"),
    ],
)
def test_a_row_beyond_the_context_is_refused_with_its_line(tmp_path, algorithm, model, size, message):
    rows = [{"prompt": "a" * n, "completion": "bc"} for n in (1, size, 2)]
    config = config_of(algorithm, f"tiny-random:{model}")
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}.*data.max_prompt_length"):
        rlhf_jax.train(config, tmp_path / "run", train_data=written(tmp_path / "rows.jsonl", rows))
    assert not (tmp_path / "run").exists()


def test_a_row_beyond_memory_is_refused_with_its_line(tmp_path, monkeypatch):
    small_machine = psutil.virtual_memory()._replace(total=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small_machine)
    rows = [{"prompt": "a" * n, "completion": "b"} for n in (100, 20_000, 2)]
    config, path = config_of("sft", "tiny-random:t5"), written(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=r"line 2: with its 20,003 tokens.*data\.check_memory"):
        rlhf_jax.train(config, tmp_path / "run", train_data=path)
    assert len(seen(config, rows[::2])) == 2
    config.data.check_memory = False
    assert len(seen(config, rows)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [("sft", "gpt2,n_positions=32"), ("reward_model", "bert,max_position_embeddings=32")],
)
def test_the_longest_prompt_and_completion_need_not_fit_together(tmp_path, algorithm, model):
    words = "abcdefghijklmnopqrstuvwxyz"
    rows = [{"prompt": p, "chosen": c, "rejected": "!"} for p, c in ((words, "xy"), ("xy", words))]
    config = config_of(algorithm, f"tiny-random:{model}")
    name = "loss" if algorithm == "sft" else "score_chosen"

    def measured(rows):
        return rlhf_jax.evaluate(config, tmp_path, validation_data=rows)[name]

    weights = [3, 27] if algorithm == "sft" else None  # the trained tokens of each row
    alone = np.average([measured([row]) for row in rows], weights=weights)
    assert measured(rows) == pytest.approx(alone, rel=1e-4)


@pytest.mark.slow
def test_what_was_cut_dropped_or_trained_on_stands_beside_the_result(tmp_path, capsys):
    config = small_config("dpo", **{"data.max_prompt_length": 8, "log.quiet": False})
    rows = [*PAIRS, {"prompt": "a", "chosen": "b", "rejected": "b"}]
    splits = {"train": rows, "validation": [*PAIRS[:3], PAIRS[3] | {"chosen": "new"}]}
    check(config, tmp_path, train_data=rows, validation_data=splits["validation"])
    assert "train[6] as the model sees it, after its prompt lost 1 tokens" in capsys.readouterr().out
    rlhf_jax.train(config, tmp_path, train_data=rows, validation_data=splits["validation"])
    data = json.loads((tmp_path / "summary.json").read_text())["data"]
    assert (data["data.train"]["prompts_cut"], data["data.validation"]["rows_also_in_train"]) == (2, 3)
    ending = capsys.readouterr().out.partition("standard error")[2]
    for text in (
        "2 of 13 prompts cut",
        "1 row dropped as its sides are the same",
        "3 rows are also training",
    ):
        assert text in ending and text in (tmp_path / "report.html").read_text()


def test_a_plan_follows_the_lengths_of_the_data(capsys):
    def update_bytes(size):
        rows = [{"prompt": "a" * n, "completion": "bc"} for n in (1, size)]
        return plan(config_of("sft"), train_data=rows)["phases"]["update"]["estimated_bytes"]

    assert update_bytes(10) < update_bytes(900)
    assert "prompts of 900 tokens and responses of 3" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "kto", "grpo"])
def test_by_default_a_long_chat_has_the_tokens_of_its_template(algorithm):
    essay = " ".join(f"The tide turned at {hour} past noon." for hour in range(90))
    prompt = [SYSTEM, *chat(essay, "Noted.", "Say it again.")]
    config = config_of(algorithm, "HuggingFaceTB/SmolLM2-135M-Instruct")
    run = prepared_run(config, [row_for(algorithm, prompt, essay)])
    example, ids_of = run.data.splits["train"][0], run.networks.source.tokenizer.apply_chat_template
    assert example.prompt == ids_of(prompt, add_generation_prompt=True, return_dict=False)
    if algorithm != "grpo":  # the line break after the last turn is never generated
        whole = ids_of([*prompt, *chat(essay, first=1)], return_dict=False)
        assert example.prompt + example.responses[0] == whole[:-1]


@pytest.mark.hub
def test_published_bart_has_the_labels_and_loss_of_transformers(tmp_path):
    import torch
    import transformers

    name, text = "facebook/bart-base", "The library opens at ten on Sundays."
    row = {"prompt": "The <mask> opens at ten on Sundays.", "completion": text, "label": True}
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        row["prompt"], text_target=text, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()(**batch).loss.item()
    labels = batch["labels"][0].tolist()

    loss = rlhf_jax.evaluate(config_of("sft", name), tmp_path, validation_data=[row])["loss"]
    config = config_of("kto", name, evaluation={"perplexity": True}, generation={"max_new_tokens": 16})
    perplexity = rlhf_jax.evaluate(config, tmp_path, validation_data=[row])["perplexity"]
    assert (loss, np.log(perplexity)) == pytest.approx((expected, expected), abs=1e-3)
    logprobs = rlhf_jax.Policy.from_pretrained(name).eval([row["prompt"]], [[labels]]).logprobs
    assert -logprobs.mean() == pytest.approx(expected, abs=1e-3)
    pair = {"prompt": row["prompt"], "chosen": text, "rejected": "No."}
    for algorithm, given in (
        ("dpo", pair),
        ("kto", row),
        ("ilql", row),
        ("sft", row | {"completion": f"<s>{text}"}),
    ):
        assert (
            prepared_run(config_of(algorithm, name), [given]).data.splits["train"][0].responses[0] == labels
        )
    legacy = prepared_run(config_of("sft", name, data={"legacy_tokens": True}), [row])
    assert legacy.data.splits["train"][0].responses == [labels[1:]]


@pytest.mark.slow
def test_ktos_mismatched_pairs_stay_within_the_context():
    """A position beyond the table would read its last row, so that row must change nothing."""
    words = "abcdefghijklmnopqrstuvwxyz"
    rows = [{"prompt": p, "completion": c, "label": True} for p, c in ((words, "xy"), ("xy", words))]
    fields = {"model.name": "tiny-random:gpt2,n_positions=32", "model.trained_blocks": None}
    with parts(rows, algorithm="kto", **fields, **{"train.batch_size": 2}) as p:
        trained = jax.tree.map(np.array, p.state.trained)
        trained["policy"]["embed"]["positions"]["weight"][-1] = np.linspace(
            -9, 9, p.networks.model.arch.width
        )
        flipped = jax.tree.map(np.array, trained)
        flipped["policy"]["embed"]["positions"]["weight"][-1] *= -1
        for weights in trained, flipped:  # the estimate is clipped at 0, so try a change in each direction
            batch = p.collect(p.state.replace(trained=weights))[0]
            np.testing.assert_allclose(batch.extras["mismatched_kl"], 0, atol=1e-5)
