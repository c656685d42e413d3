"""What chat templates write, on small ones with the mechanisms of real ones, and on the real ones."""

import importlib.metadata
import json
import random

import pytest
from dialects import CHATML, WITH_TOOLS, chat, encoded, prepared, sample, shown, written

from rlhf_jax import UserError
from rlhf_jax.data import templates, tokens
from rlhf_jax.hf.pretrained import Pretrained

SYSTEM = {"role": "system", "content": "Be kind."}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": "two"}}}
CALLING = [*chat("q"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}({{ messages[0].content ~ ' ' if loop.last }}"
    "{{ m.content }}){% else %} {{ m.content }}<eos>{% endif %}{% endfor %}"
)
OPENS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "'<a>'", "'<a><think>\n'"
)


def with_template(template):
    model = Pretrained("tiny-random:gpt2,vocab_size=272")  # with room for a real template's special tokens
    model.tokenizer.chat_template = template
    return model


def seen(model, row, kind="demonstrations"):
    return [shown(model, x) for x in prepared(model, [row], kind=kind, limit=5000, response=5000).items]


def test_a_system_message_that_moves_is_in_every_prompt():
    model = with_template(MOVES_SYSTEM)
    assert seen(model, {"messages": [SYSTEM, *chat("q", "r", "s", "t")]}) == [
        "(Be kind. q)[ r<eos>]",
        "(q) r<eos>(Be kind. s)[ t<eos>]",
    ]
    assert seen(model, {"prompt": [SYSTEM, *chat("q", "r")], "completion": "s"}) == ["(Be kind. q) r[s<eos>]"]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"content": "<b>r"}, "<b>r"),
        ({"content": "<think>\nhm\n</think>\n\nr"}, "hm\n</think>\n\nr"),
        ({"content": "hm</think>r"}, "hm</think>r"),
        ({"content": "r", "reasoning_content": "hm"}, "hm\n</think>\n\nr"),
        ({"content": "r", "thinking": "hm"}, "hm\n</think>\n\nr"),
    ],
)
def test_a_reply_follows_a_generation_prompt_that_opens_its_reasoning(reply, expected, caplog):
    row = {"messages": [*chat("q"), {"role": "assistant"} | reply]}
    assert seen(with_template(OPENS_THINKING), row) == [f"<u>q<eos>\n<a><think>\n[{expected}<eos>]"]
    assert ("does not close" in caplog.text) == ("</think>" not in expected)


@pytest.mark.parametrize("arguments", ["c.function.arguments", "'' + c.function.arguments"])
def test_arguments_are_json_text_for_a_template_that_writes_them_as_they_are(arguments):
    template = WITH_TOOLS.replace("c.function.arguments | tojson", arguments)
    assert seen(with_template(template), {"messages": CALLING}) == ['<u>q<eos>\n<a>[add({"x": "two"})<eos>]']


@pytest.mark.parametrize(
    ("template", "content", "message"),
    [
        (None, "", "writes no tool calls"),
        (CHATML, None, "writes no tool calls"),
        (WITH_TOOLS.replace("c.function.arguments", "1"), "", "leaves out the call of `add`"),
        (WITH_TOOLS.replace("m.content", "m.content if not m.tool_calls"), "Wait", "beside a tool call"),
    ],
)
def test_a_turn_that_the_template_does_not_write_is_refused(template, content, message):
    with pytest.raises(UserError, match=rf"rows\[0\]: message 2 cannot be trained.*{message}"):
        seen(with_template(template), {"messages": [CALLING[0], CALLING[1] | {"content": content}]})


def test_what_the_template_leaves_out_of_a_prompt_is_named(caplog):
    model = with_template(CHATML.replace("in messages", "in messages if m.role != 'system'"))
    seen(model, {"prompt": [SYSTEM, *CALLING, *chat("s")], "tools": TOOLS}, "prompts")
    assert all(
        x in caplog.text for x in ("does not use `tools`", "the role 'system'", "leaves tool calls out")
    )


# name -> its BOS, the token that ends a turn, and whether it takes a system message and tools
REAL = {
    "llama3": ("<|begin_of_text|>", "<|eot_id|>", True, False),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>", True, True),
    "llama3_2": ("<|begin_of_text|>", "<|eot_id|>", True, True),
    "qwen2_5": (None, "<|im_end|>", True, True),
    "qwen3": (None, "<|im_end|>", True, True),
    "qwen3_thinking_2507": (None, "<|im_end|>", True, True),
    "mistral": ("<s>", "</s>", True, False),
    "mistral_v2": ("<s>", "</s>", True, False),
    "mistral_v3": ("<s>", "</s>", False, False),
    "gemma": ("<bos>", "<end_of_turn>", False, False),
    "gemma3": ("<bos>", "<end_of_turn>", True, False),
    "smollm2": (None, "<|im_end|>", True, False),
    "deepseek_r1_distill": ("<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>", True, False),
}


def real(name):
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    model, (bos, eos, *_) = with_template(path.read_text(encoding="utf-8")), REAL[name]
    model.tokenizer.add_special_tokens({"eos_token": eos} | ({"bos_token": bos} if bos else {}))
    return model


def trained_text(model, example):
    return model.tokenizer.decode(
        [i for i, on in zip(*example.responses, *example.trained, strict=True) if on]
    )


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_a_real_template_trains_every_reply_after_the_prompt_of_generation(name):
    model, rng, (_, eos, has_system, has_tools) = real(name), random.Random(0), REAL[name]
    for _ in range(6):
        one = sample(rng, "demonstrations", has_tools)
        one = one._replace(system=one.system if has_system else None)
        rows = written(one)
        assert len({repr(encoded(model, [row], "demonstrations")) for row in rows.values()}) == 1
        row = rows["messages"]
        data = prepared(model, [row], kind="demonstrations", limit=5000, response=5000).items
        replies = "".join(trained_text(model, x) for x in data).split(eos)[:-1]
        for message, text in zip(
            (m for m in row["messages"] if m["role"] == "assistant"), replies, strict=True
        ):
            calls = [
                json.dumps(x["function"]["arguments"], ensure_ascii=False)
                for x in message.get("tool_calls", [])
            ]
            assert all(part in text for part in (message["content"], *calls))
        for x in data:
            options = {"tools": row.get("tools"), "add_generation_prompt": True, "date_string": "26 Jul 2024"}
            assert x.prompt == model.tokenizer.apply_chat_template(
                x.row["prompt"], return_dict=False, **options
            )

    parts = [sample(rng, "demonstrations", has_tools) for _ in range(8)]
    long = [m for x in parts for m in x.turns + chat(f"<think>\nhm\n</think>\n\n{x.replies[0]}", first=1)]
    long = [SYSTEM] * has_system + long
    turns = [i for i, message in enumerate(long) if message["role"] == "assistant"]
    template = templates.Template(model, {"tools": TOOLS} if has_tools else {})
    assert [*template.turns(long, turns, local=True)] == [*template.turns(long, turns, local=False)]


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_a_real_template_continues_a_begun_reply_as_transformers_does(name):
    model, prompt = real(name), chat("q", "It is ")
    options = {"continue_final_message": True, "return_dict": False, "date_string": "26 Jul 2024"}
    [x] = prepared(model, [{"prompt": prompt, "completion": "red"}], kind="demonstrations", limit=999).items
    assert x.prompt == tokens.encode(model, prompt) == model.tokenizer.apply_chat_template(prompt, **options)
    assert model.tokenizer.decode(x.prompt + x.responses[0]).endswith(f"It is red{REAL[name][1]}")


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_a_real_template_trains_a_call_and_the_text_beside_it_or_refuses(name):
    model = real(name)
    for content in (None, "One moment."):
        row = {"messages": [CALLING[0], CALLING[1] | {"content": content}], "tools": TOOLS}
        if name.startswith("qwen") or (not content and name.startswith("llama3_")):
            [x] = prepared(model, [row], kind="demonstrations", limit=None, response=999).items
            assert all(part in trained_text(model, x) for part in ("add", '{"x": "two"}', content or ""))
        else:
            with pytest.raises(
                UserError, match=r"no tool calls|beside a tool call|the call of|must be non-empty"
            ):
                prepared(model, [row], kind="demonstrations")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_a_real_template_trains_reasoning_in_either_form(name):
    model = real(name)
    for reply in ({"content": "<think>\nhm\n</think>\n\nr"}, {"content": "r", "reasoning_content": "hm"}):
        [text] = seen(model, {"messages": [*chat("q"), {"role": "assistant"} | reply]})
        assert text.replace("[", "").endswith(f"<think>\nhm\n</think>\n\nr{REAL[name][1]}]")
        assert text.index("[") < text.index("hm") and text.count("<think>") == 1
