"""From rows to tokens: layouts, cuts, chats, splits and the cache."""

import json
import random

import pytest
from dialects import CHATML, chat, prepared, shown
from support import sentencepiece

from rlhf_jax import UserError
from rlhf_jax.data import cache, datasets, sources, tokens
from rlhf_jax.data.encoding import Dropped, Encoder
from rlhf_jax.data.order import batch_indices
from rlhf_jax.data.tokens import encode
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.sampling.sampler import continuations
from rlhf_jax.tasks import BUILTIN, TASKS, gsm8k, tldr

POST = {"subreddit": "a", "title": "{Title}", "post": "First line.\nSecond line.", "summary": "Short."}
QUERY = tldr.TEMPLATE.format(**POST)


@pytest.fixture
def model():
    return Pretrained("tiny-random:gpt2")


HH = "\n\nHuman: q\n\nAssistant: r\n\nHuman: s\n\nAssistant:"
COMPARISON = {"info": POST, "summaries": [{"text": "x"}, {"text": " y"}], "choice": 1}


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("prompts", {"text": "ab"}, "ab"),
        ("prompts", {"text": HH + " t"}, HH),
        ("prompts", {"messages": chat("q", "r", "s", "t")}, "<u>q<eos>\n<a>r<eos>\n<u>s<eos>\n<a>"),
        ("prompts", {" Prompt": "a", "completions": ["b"], "labels": [True]}, "a"),
        ("prompts", POST, QUERY),
        ("demonstrations", {"text": "ab", "label": 0}, "<eos>[ab<eos>]"),
        ("demonstrations", {"prompt": "hel", "completion": "lo"}, "hel[lo<eos>]"),
        ("demonstrations", {"prompt": "a", "completion": "b<eos>", "label": True}, "a[b<eos>]"),
        (
            "demonstrations",
            {"prompt": "a", "completions": ["b", "c"], "labels": [True, True]},
            "a[\nb\nc<eos>]",
        ),
        ("demonstrations", {"question": "1+1", "answer": 2}, "1+1\n[2<eos>]"),
        ("demonstrations", {"prompt": "a", "chosen": "b", "rejected": "c"}, "a[b<eos>]"),
        ("demonstrations", POST, QUERY + "[ Short.<eos>]"),
        (
            "demonstrations",
            {"messages": chat("q", "r", "s", "t")},
            "<u>q<eos>\n<a>[r<eos>]\n<u>s<eos>\n<a>[t<eos>]",
        ),
        ("demonstrations", {"messages": chat("q", "r", "s")}, "<u>q<eos>\n<a>[r<eos>]"),
        (
            "demonstrations",
            {"prompt": chat("q", "r", "s"), "completion": chat("t", first=1)},
            "<u>q<eos>\n<a>r<eos>\n<u>s<eos>\n<a>[t<eos>]",
        ),
        ("pairs", {"prompt": "a", "chosen": "b", "rejected": ""}, "a[b<eos>]|[<eos>]"),
        ("pairs", {"chosen": "sky is blue", "rejected": "sky is black"}, "sky is[ blue<eos>]|[ black<eos>]"),
        ("pairs", {"chosen": HH + " I do", "rejected": HH + " I don't"}, HH + "[ I do<eos>]|[ I don't<eos>]"),
        ("pairs", {"chosen": chat("q", "r"), "rejected": chat("q", "s")}, "<u>q<eos>\n<a>[r<eos>]|[s<eos>]"),
        (
            "pairs",
            {"prompt": "q", "chosen": chat("q", "r"), "rejected": chat("q", "s"), "messages": chat("q", "r")},
            "<u>q<eos>\n<a>[r<eos>]|[s<eos>]",
        ),
        (
            "pairs",
            {"prompt": chat("q"), "chosen": chat("r", first=1), "rejected": chat("s", first=1)},
            "<u>q<eos>\n<a>[r<eos>]|[s<eos>]",
        ),
        (
            "pairs",
            {"prompt": "q", "chosen": chat("r", first=1), "rejected": chat("s", first=1)},
            "<u>q<eos>\n<a>[r<eos>]|[s<eos>]",
        ),
        ("pairs", COMPARISON, QUERY + "[ y<eos>]|[ x<eos>]"),
    ],
)
def test_layouts(model, kind, row, expected):
    model.tokenizer.chat_template = CHATML
    assert [shown(model, x) for x in prepared(model, [row], kind=kind).items] == [expected]


@pytest.mark.parametrize("answer", [{"label": "Short."}, {"completion": "Short."}, {"completion": " Short."}])
def test_a_space_after_tldr_goes_to_the_summary(model, answer):
    [example] = prepared(model, [{"prompt": f"{QUERY} "} | answer], "tldr", kind="demonstrations").items
    assert shown(model, example) == QUERY + "[ Short.<eos>]"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "long"}, "long<eos>"),
        ({"prompt": "q", "completion": chat("r", "s", first=1)}, "r\ns<eos>"),
        ({"messages": chat("q", "long")}, "long<eos>"),
        ({"prompt": "q"}, ""),
    ],
)
def test_a_reference_is_tokenised_whole_as_in_training(model, row, expected):
    model.tokenizer.chat_template = CHATML
    encoder = Encoder(model, "prompts", TASKS["prompts"].prepare, response_limit=2)
    assert model.tokenizer.decode(encoder.reference_ids(prepared(model, [row])[0].row)) == expected


def test_a_column_mapping_renames_and_other_columns_stay(model):
    rows = [{"Instruction": "a", "output": "b", "Level": 3}]
    data = prepared(model, rows, kind="demonstrations", columns=("prompt=instruction", "completion=output"))
    assert data[0].row == {"prompt": "a", "completion": "b", "Level": 3}
    with pytest.raises(UserError, match="names `answer`, but rows has no such column"):
        prepared(model, rows, columns=("prompt=instruction", "gold=answer"))


def test_rows_that_teach_nothing_are_dropped_with_their_reason(model):
    rows = [{"prompt": "a", "chosen": "bcd", "rejected": x} for x in ("bce", "x")]
    data = prepared(model, rows, kind="pairs", response=2)
    assert shown(model, data[0]) == "a[bc]|[x<eos>]" and data.index["response_cut"].tolist() == [2]
    assert "the same" in data.summary.dropped[0][1]
    rows = [{"messages": chat("q", "r"), "label": label} for label in (True, False)]
    assert prepared(model, rows, kind="demonstrations").summary.dropped == {
        1: ("rows[1]", "its `label` is false")
    }


@pytest.mark.parametrize(
    ("name", "template", "limit", "expected"),
    [
        ("gpt2", None, 50, ["User: q\n\nAssistant:[ ~r<eos>]\n\nUser: s\n\nAssistant:[ t<eos>]"]),
        ("gpt2", CHATML, 8, ["<u>q<eos>\n<a>[~r<eos>]", "<u>q<eos>\n<a>~r<eos>\n<u>s<eos>\n<a>[t<eos>]"]),
        (  # a reasoning template, which forgets the thoughts (~) of earlier turns
            "gpt2",
            CHATML.replace("m.content", "m.content if loop.last else m.content.lstrip('~')"),
            50,
            ["<u>q<eos>\n<a>[~r<eos>]", "<u>q<eos>\n<a>r<eos>\n<u>s<eos>\n<a>[t<eos>]"],
        ),
        ("t5", CHATML.replace("<eos>\n", ""), 50, ["<u>q<a><eos>[~r<eos>]", "<u>q<a>~r<u>s<a><eos>[t<eos>]"]),
    ],
    ids=["no template", "too long for one", "reasoning", "seq2seq"],
)
def test_every_reply_is_trained_after_the_prompt_that_generation_would_see(name, template, limit, expected):
    model = Pretrained(f"tiny-random:{name}")
    model.tokenizer.chat_template = template
    data = prepared(model, [{"messages": chat("q", "~r", "s", "t")}], kind="demonstrations", response=limit)
    assert [shown(model, x) for x in data.items] == expected
    assert all(x.prompt == encode(model, x.row["prompt"]) for x in data.items)


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHATML.replace("m.content", "m.content[:2]"), chat("q", "red"), "leaves out its text 'red'"),
        (CHATML, [{"role": "Human", "content": "q"}, *chat("r", first=1)], "has the role 'Human'"),
        (None, chat("q", None), "message 2 of `messages` has no `content`"),
        (CHATML, chat("q"), "none of its tokens would be trained"),
    ],
)
def test_a_chat_that_cannot_be_trained_is_refused(model, template, messages, message):
    model.tokenizer.chat_template = template
    with pytest.raises(UserError, match=message):
        prepared(model, [{"messages": messages}], kind="demonstrations")


def test_templates_get_a_fixed_date_and_the_plain_one_a_bos(model):
    model.tokenizer.add_special_tokens({"bos_token": "<s>"})
    assert tokens.chat_text(model, chat("q"), generate=True) == "<s>User: q\n\nAssistant:"
    model.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}"
    assert tokens.chat_text(model, chat("q"), generate=True) == "26 Jul 2024"


def test_a_sentencepiece_completion_neither_gains_nor_loses_a_space(model):
    tokenizer = sentencepiece()
    model._tokenizer_and_new_ids = tokenizer, range(0)
    for text in ("b", " b"):
        ids = tokens.completion(model, text)
        assert tokenizer.decode(encode(model, "a") + ids) == f"a{text}<eos>"
        assert continuations([tokenizer.decode(ids[:-1])], [ids], tokenizer) == [text]


def test_a_split_keeps_a_prompts_rows_together_for_any_method(model):
    rows = [{"prompt": f"p{i % 40}", "chosen": f"{i}", "rejected": "no"} for i in range(120)]
    held = []
    for kind in ("prompts", "pairs"):
        train, validation = prepared(model, rows, kind=kind).split(0.1)
        held.append({validation[i].row["prompt"] for i in range(len(validation))})
        assert (len(train), len(validation)) == (108, 12) and train.fingerprint() != validation.fingerprint()
        assert not held[-1] & {train[i].row["prompt"] for i in range(len(train))}
    assert held[0] == held[1]


def test_a_large_file_is_tokenised_once_and_mapped(model, tmp_path, monkeypatch):
    rows, path = [{"prompt": f"p{i}", "completion": "c" * i, "n": i} for i in range(9)], tmp_path / "rows"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def load(**settings):
        return prepared(model, sources.open_source(path), kind="demonstrations", **settings)

    small = load()
    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    assert isinstance(load().items, cache.CachedExamples) and load(response=3).response_width == 3
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "scan", pytest.fail)
        large = load()
    assert [large[i] for i in range(9)] == small.items and large.fingerprint() == small.fingerprint()
    path.write_text(path.read_text().replace("p3", "q3"))
    assert load()[3].row["prompt"] == "q3"


@pytest.mark.parametrize(
    ("text", "correct", "formatted"),
    [
        ("2 + 3 = 5. The answer is 1,200.", 1, 1),
        ("The answer is **$1200.00**", 1, 1),
        ("The answer is 1200, or 7", 1, 0.5),
        ("It is 1300-1200", 1, 0),
        ("The answer is -1200", 0, 1),
        ("The answer is 1200.5", 0, 1),
        ("no idea", 0, 0),
    ],
)
def test_answers_are_checked_by_rule(model, text, correct, formatted):
    row = prepared(model, [{"question": "q", "answer": "<<2*600=1200>>\n#### 1,200"}], "gsm8k")[0].row
    texts = [chat(text, first=1), row["completion"]]
    assert gsm8k.correct(texts, [row["solution"]] * 2) == [correct, 1]
    assert gsm8k.formatted(texts) == [formatted, 1]


def test_built_in_training_and_validation_rows_share_no_prompt():
    for name, column in (("tldr_pairs", "post"), ("word_problems", "question")):
        train, validation = (
            {row[column] for row in BUILTIN[f"builtin:{name}/{x}"]()} for x in ("train", "validation")
        )
        assert len(validation) >= 48 and not train & validation


@pytest.mark.parametrize(("side", "kept"), [("left", "cdef"), ("right", "abcd")])
def test_long_prompts_are_cut_and_counted(model, side, kept):
    prompts = prepared(model, ["abcdef", "wxyz"], limit=4, side=side)
    assert [shown(model, x) for x in prompts.items] == [kept, "wxyz"]
    assert prompts.index["prompt_cut"].tolist() == [2, 0]


def test_a_query_that_no_cut_makes_fit_is_dropped_and_counted(model):
    prompts = prepared(model, [POST, POST | {"title": "long" * 20}], "tldr", limit=60)
    assert (
        prompts.index["prompt_cut"].tolist() == [len("\nSecond line.")]
        and prompts.summary.dropped[1][0] == "rows[1]"
    )
    assert prompts[0].row["prompt"] == "SUBREDDIT: r/a\n\nTITLE: {Title}\n\nPOST: First line.\n\nTL;DR:"


def test_raw_posts_and_prompt_rows_give_the_same_batch(model):
    formatted = {"prompt": tldr.TEMPLATE.format(**POST), "completion": " Short."}
    batch = prepared(model, [POST, formatted], "tldr", limit=60).batch([0, 1])
    assert (batch.sequences.prompt[0] == batch.sequences.prompt[1]).all()
    assert all(batch.rows[0][name] == batch.rows[1][name] for name in ("prompt", "completion", "shown_text"))
    assert batch.rows[1]["title"] is None


@pytest.mark.parametrize(
    ("row", "task", "message"),
    [
        ({"other": "a"}, "prompts", "no `prompt`; its columns are"),
        ({"prompt": ""}, "prompts", "the prompt is empty"),
        ({"prompt": 7}, "prompts", "must be a string, or a list of messages"),
        (POST | {"post": None}, "tldr", r"lacks \['post'\]"),
        (POST | {"summary": 3}, "tldr", "must be text"),
    ],
)
def test_a_bad_row_is_named(model, row, task, message):
    with pytest.raises(UserError, match=rf"rows\[1\]: .*{message}"):
        prepared(model, ["fine", row], task)


def test_there_is_one_bos_whoever_writes_it():
    from tokenizers.processors import TemplateProcessing

    model = Pretrained("tiny-random:gpt2,vocab_size=265")
    tokenizer = model.tokenizer
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.chat_template = "<s>{{ messages[0].content }}{{ '!' if add_generation_prompt }}"
    for prompt in ("abc!", "<s>abc!", [{"role": "user", "content": "abc"}]):
        assert tokenizer.decode(encode(model, prompt)) == "<s>abc!"
    assert tokenizer.decode(prepared(model, ["abcdef"], limit=3)[0].prompt) == "<s>ef"


@pytest.mark.parametrize(("side", "kept"), [("left", "def<eos>"), ("right", "abc<eos>")])
def test_an_encoders_prompt_keeps_its_eos(side, kept):
    model = Pretrained("tiny-random:t5")
    assert model.tokenizer.decode(prepared(model, ["abcdef"], limit=4, side=side)[0].prompt) == kept


def test_the_fast_cut_equals_the_rule_done_slowly():
    from tokenizers import ByteLevelBPETokenizer

    posts = [row["post"] for row in BUILTIN["builtin:tldr/validation"]()]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(posts, vocab_size=900, show_progress=False)
    rng = random.Random(0)
    for post in posts:
        limit = rng.randrange(8, 90)

        def fits(text, limit=limit):
            return len(tokenizer.encode(f"POST: {text}\n\nTL;DR:").ids) <= limit

        slow = post
        while slow and not fits(slow):
            slow = slow[: slow.rfind("\n")]  # -1 drops a character
        if fits(slow):
            assert tldr.cut_post(post, fits) == slow
        else:
            with pytest.raises(Dropped):
                tldr.cut_post(post, fits)


def test_cutting_a_long_post_tokenises_it_few_times():
    calls = []
    assert len(tldr.cut_post("word " * 20_000, lambda text: calls.append(0) or len(text) <= 333)) == 333
    assert len(calls) < 50


def test_the_copied_share():
    assert tldr.copied(["The cat sat on me", "cat sat", ""], ["the cat sat, on a mat"] * 3) == [2 / 3, 0, 0]


def test_each_epoch_visits_every_row_once_in_a_new_order():
    order = [i for step in range(5) for i in batch_indices(10, 4, 0, step)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10)) and order[:10] != order[10:]
    assert batch_indices(10, 4, 1, 0) != order[:4]


def test_the_built_in_posts_are_distinct():
    train, validation = (BUILTIN[f"builtin:tldr/{split}"]() for split in ("train", "validation"))
    assert len(train) >= 200 and len(validation) >= 64
    for name in ("title", "post", "summary"):
        assert len({row[name] for row in train + validation}) == len(train + validation)


def test_token_ids_that_are_nested_unevenly_are_refused():
    with pytest.raises(UserError, match="Expected a row of token ids"):
        tokens.query_ids(Pretrained("tiny-random:gpt2"), [[[1, 2], [3]]])
