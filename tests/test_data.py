import gzip
import json
import random

import pytest

from rlhf_jax import UserError
from rlhf_jax.data import read
from rlhf_jax.data.prompts import TooLong, batch_indices, encode, tokenize
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.tasks import BUILTIN, TASKS, tldr

ROWS = [{"prompt": "café\u2028bar", "n": 1}, {"prompt": "two\nlines", "n": 2}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
POST = {"subreddit": "a", "title": "{Title}", "post": "First line.\nSecond line.", "summary": "Short."}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n" + TEXT.replace("\n", "\n  \n")).encode(),
        TEXT.rstrip().encode(),
        gzip.compress(TEXT.encode("utf-8-sig")),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "crlf", "cr", "blank lines", "no last newline", "gzip"],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "rows").write_bytes(data)
    assert [record.row for record in read.from_file(tmp_path / "rows")] == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"{}\n\n{broken\n", "rows, line 3: not valid JSON"),
        (b"{}\n[1]\n", "line 2: expected one object"),
        (b'{}\n{"prompt": "caf\xe9"}\n', "line 2: the text is not valid Unicode"),
        (b"[" * 100_000, "line 1: the JSON is nested too deeply"),
        (b" " * (read.MAX_LINE + 5), "line 1: longer than the limit"),
        (gzip.compress(TEXT.encode())[:-9], "cannot be read"),
        (b"\n", "holds no rows"),
    ],
    ids=["syntax", "list", "latin-1", "nesting", "length", "cut gzip", "empty"],
)
def test_a_broken_file_is_named(tmp_path, data, message):
    (tmp_path / "rows").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read.from_file(tmp_path / "rows")


@pytest.fixture
def model():
    return Pretrained("tiny-random:gpt2")


def prepared(model, rows, task="prompts", limit=100, side="left"):
    return tokenize(read.from_rows(rows, "rows"), model, TASKS[task].prepare, limit=limit, side=side)


@pytest.mark.parametrize(("side", "kept"), [("left", "cdef"), ("right", "abcd")])
def test_long_prompts_are_cut_and_counted(model, side, kept):
    prompts = prepared(model, ["abcdef", "wxyz"], limit=4, side=side)
    assert model.tokenizer.batch_decode(prompts.tokens) == [kept, "wxyz"] and prompts.cut == 1


def test_a_query_that_no_cut_makes_fit_is_dropped_and_counted(model):
    prompts = prepared(model, [POST, POST | {"title": "long" * 20}], "tldr", limit=60)
    assert (len(prompts), prompts.cut, prompts.dropped) == (1, 1, {1: "rows[1]"})
    assert (
        prompts.records[0].row["prompt"] == "SUBREDDIT: r/a\n\nTITLE: {Title}\n\nPOST: First line.\n\nTL;DR:"
    )


def test_raw_posts_and_prompt_rows_give_the_same_batch(model):
    formatted = {"prompt": tldr.TEMPLATE.format(**POST), "completion": " Short."}
    batch = prepared(model, [POST, formatted], "tldr", limit=60).batch([0, 1])
    assert (batch.tokens[0] == batch.tokens[1]).all()
    assert all(batch.rows[0][name] == batch.rows[1][name] for name in ("prompt", "completion", "shown_text"))
    assert batch.rows[1]["title"] is None


@pytest.mark.parametrize(
    ("row", "task", "message"),
    [
        ({"text": "a"}, "prompts", "no `prompt`; its columns are"),
        ({"prompt": ""}, "prompts", "the prompt is empty"),
        ({"prompt": 7}, "prompts", "must be a string, or a list of messages"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "prompts", "has no chat template"),
        (POST | {"post": None}, "tldr", r"lacks \['post'\]"),
        (POST | {"summary": 3}, "tldr", "must be text"),
    ],
)
def test_a_bad_row_is_named(model, row, task, message):
    with pytest.raises(UserError, match=rf"rows\[1\]: .*{message}"):
        prepared(model, ["fine", row], task)


def test_there_is_one_bos_whoever_writes_it(model):
    from tokenizers.processors import TemplateProcessing

    tokenizer = model.tokenizer
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.chat_template = "<s>{{ messages[0].content }}{{ '!' if add_generation_prompt }}"
    for prompt in ("abc!", "<s>abc!", [{"role": "user", "content": "abc"}]):
        assert tokenizer.decode(encode(model, prompt)) == "<s>abc!"
    assert tokenizer.decode(prepared(model, ["abcdef"], limit=3).tokens[0]) == "<s>ef"


@pytest.mark.parametrize(("side", "kept"), [("left", "def<eos>"), ("right", "abc<eos>")])
def test_an_encoders_prompt_keeps_its_eos(side, kept):
    model = Pretrained("tiny-random:t5")
    assert model.tokenizer.decode(prepared(model, ["abcdef"], limit=4, side=side).tokens[0]) == kept


def test_a_data_set_is_read_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "validation.jsonl").write_text(TEXT, encoding="utf-8")
    for spec, default in ((f"{tmp_path}/set:validation", "train"), (f"{tmp_path}/set", "validation")):
        assert [record.row for record in read.from_hub(spec, default)] == ROWS
    with pytest.raises(UserError, match="split test, cannot be loaded"):
        read.from_hub(f"{tmp_path}/set", "test")


def test_the_fast_cut_equals_the_rule_done_slowly():
    from tokenizers import ByteLevelBPETokenizer

    posts = [record.row["post"] for record in read.from_file(BUILTIN["builtin:tldr/validation"])]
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
            with pytest.raises(TooLong):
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
    train, validation = (
        read.from_file(BUILTIN[f"builtin:tldr/{split}"]) for split in ("train", "validation")
    )
    assert len(train) >= 200 and len(validation) >= 64
    for name in ("title", "post", "summary"):
        assert len({record.row[name] for record in train + validation}) == len(train + validation)
