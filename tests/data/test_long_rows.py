"""Long chats and huge texts cost in proportion, and get the tokens that the slow way gives."""

import random

import pytest
from dialects import CHATML, WITH_TOOLS, chat, prepared, sample
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from rlhf_jax import UserError
from rlhf_jax.data import templates, tokens
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.tasks import BUILTIN

POSTS = [row["post"] for row in BUILTIN["builtin:tldr/validation"]()]
WORDS = " ".join(POSTS).split()
FORGETS = CHATML.replace("m.content", "m.content if loop.last else m.content[3:]")
NUMBERS_TURNS = CHATML.replace("{{ m.content", "{{ loop.index }}{{ m.content").replace(
    "{{ '<a>'", "{{ '<a>' ~ (messages | length + 1)"
)
MOVES_SYSTEM = "{{ '<s>' }}" + CHATML.replace("<eos>", "{{ '!' if loop.last and m.role == 'user' }}<eos>")


@pytest.fixture(scope="module")
def merging_tokenizer():
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([*POSTS, "a" * 64], vocab_size=600, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<eos>")


@pytest.fixture
def model(merging_tokenizer):
    model = Pretrained("tiny-random:gpt2,vocab_size=640")
    model._tokenizer_and_new_ids = merging_tokenizer, range(0)
    model.tokenizer.chat_template = CHATML
    return model


@pytest.fixture
def work(model, monkeypatch):
    """The size of each text that is rendered or tokenised."""
    sizes, render, encode = [], model.tokenizer.apply_chat_template, model.tokenizer.encode

    def counted(text):
        sizes.append(len(text))
        return text

    monkeypatch.setattr(model.tokenizer, "apply_chat_template", lambda *x, **y: counted(render(*x, **y)))
    monkeypatch.setattr(model.tokenizer, "encode", lambda text, **options: encode(counted(text), **options))
    return sizes


def texts(count, words=20):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def without_shortcuts(monkeypatch):
    monkeypatch.setattr(templates, "FEW_REPLIES", 2**31)
    for name in ("MAX_WHOLE_TEXT", "_CONTEXT", "_MARGIN"):
        monkeypatch.setattr(tokens, name, 2**31)


@pytest.mark.parametrize(
    ("template", "limit", "asker"),
    [(CHATML, 256, "tool"), (CHATML, 10**5, "user"), (FORGETS, 256, "tool"), (MOVES_SYSTEM, 256, "user")],
)
def test_ten_times_the_turns_take_at_most_fifteen_times_the_work(model, work, template, limit, asker):
    model.tokenizer.chat_template, totals = template, []
    for count in (30, 300):
        messages = [m | {"role": asker} if i and i % 2 == 0 else m for i, m in enumerate(chat(*texts(count)))]
        work.clear()
        prepared(model, [{"messages": messages}], kind="demonstrations", limit=2 * limit, response=limit)
        totals.append(sum(work))
    assert totals[1] <= 15 * totals[0]


@pytest.mark.parametrize("template", [None, WITH_TOOLS, FORGETS, NUMBERS_TURNS, MOVES_SYSTEM])
@pytest.mark.parametrize("limit", [90, 10**5])
def test_a_long_chat_gets_the_tokens_of_rendering_every_prefix(model, template, limit, monkeypatch):
    model.tokenizer.chat_template, rng = template, random.Random(0)
    parts = [sample(rng, "demonstrations", tools=template == WITH_TOOLS) for _ in range(12)]
    rows = [{"messages": [m for x in parts for m in x.turns + chat(*x.replies, first=1)]}]
    fast = prepared(model, rows, kind="demonstrations", limit=limit, response=limit).items
    without_shortcuts(monkeypatch)
    assert fast == prepared(model, rows, kind="demonstrations", limit=limit, response=limit).items


def huge_rows(text):
    return [
        {"prompt": text, "completion": text},
        {"text": text},
        {"messages": chat("q", "r", text, "s", "t", text, "u", "v")},
        {"subreddit": "a", "title": "b", "post": text, "summary": "c"},
    ]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("text", [*texts(1, 14_000), "b " + "a" * 70_001], ids=["words", "one word"])
def test_a_huge_text_keeps_the_tokens_that_tokenising_all_of_it_would(model, side, text, monkeypatch):
    rows = huge_rows(text)[:3]
    fast = prepared(model, rows, kind="demonstrations", side=side).items
    without_shortcuts(monkeypatch)
    for x, y in zip(fast, prepared(model, rows, kind="demonstrations", side=side).items, strict=True):
        assert (x.prompt, x.responses, x.trained) == (y.prompt, y.responses, y.trained)
        assert (x.prompt_cut, x.response_cut) == pytest.approx((y.prompt_cut, y.response_cut), rel=0.05)


def test_only_the_ends_of_a_huge_text_are_tokenised(model, monkeypatch):
    sizes, encode = [], model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", lambda x, **y: sizes.append(len(x)) or encode(x, **y))
    prepared(model, huge_rows(texts(1, 1000)[0] * 1000), kind="demonstrations")
    assert sum(sizes) < 500_000


def test_a_chat_past_the_limit_is_refused_before_any_work(model, work):
    with pytest.raises(UserError, match=r"rows\[0\]: the chat has 3,000 replies.*split the chat"):
        prepared(model, [{"messages": chat(*["a" * 60] * 6000)}], kind="demonstrations")
    assert sum(work) < 100
