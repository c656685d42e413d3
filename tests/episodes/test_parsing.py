"""Tool calls are read as Transformers' `parse_response` reads them."""

import inspect
import json
import random
import re
from importlib import resources

import pytest

from rlhf_jax import UserError
from rlhf_jax.episodes.chat import Chat
from rlhf_jax.hf.pretrained import Pretrained

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FUNCTION_TAGS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>\n<function={{ c.function.name }}>\n</function>\n</tool_call>{% endfor %}<eos>{% endfor %}"
)
JSON_TAGS = FUNCTION_TAGS.replace(
    "<function={{ c.function.name }}>\n</function>", "{{ c.function | tojson }}"
)
CALL = '<tool_call>{"name": "f", "arguments": {"a": "2"}}</tool_call>'


def chat_with(template, end="<eos>"):
    """Returns a `Chat` on a byte tokenizer, and that tokenizer. The template's tags are tokens."""
    source = Pretrained("tiny-random:llama")
    tokenizer = source.tokenizer
    tokenizer.chat_template = template
    tokenizer.add_special_tokens({"eos_token": end})
    tokenizer.add_tokens([tag for tag in TAGS if tag in template])
    return Chat(source, [tokenizer.eos_token_id], with_tools=True), tokenizer


def tools_with(**properties):
    parameters = {"type": "object", "properties": properties}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def parse(template, text, prompt="", **properties):
    chat, tokenizer = chat_with(template)
    return chat.message(tokenizer.encode(text + "<eos>"), prompt, tools_with(**properties))


def function_call(name, texts):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"type": ["integer", "string"]}, "3.10", "3.10"),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "boolean"}, "True", True),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
    ],
)
def test_an_argument_gets_the_type_that_its_schema_declares(schema, text, expected):
    message, _ = parse(FUNCTION_TAGS, function_call("f", {"a": text}), a=schema)
    assert repr(message["tool_calls"][0]["function"]["arguments"]) == repr({"a": expected})


def test_a_quoted_number_is_converted_unless_a_text_is_allowed():
    for types, expected in (("integer", 2), (["integer", "string"], "2")):
        [call] = parse(JSON_TAGS, CALL, a={"type": types})[0]["tool_calls"]
        assert call["function"]["arguments"] == {"a": expected}


@pytest.mark.parametrize("text", ["<tool_call>[1]</tool_call>", CALL[:-12], CALL + "<tool_call>{"])
def test_a_malformed_call_makes_its_turn_plain_text(text):
    assert parse(JSON_TAGS, text) == ({"role": "assistant", "content": text}, True)


def test_a_call_within_reasoning_is_not_made():
    expected = {"role": "assistant", "content": "No.", "reasoning_content": CALL}, False
    assert parse(JSON_TAGS, f"<think>\n{CALL}</think>\n\nNo.") == expected
    assert parse(JSON_TAGS, f"{CALL}</think>No.", "<think>\n") == expected
    assert "tool_calls" not in parse(JSON_TAGS, f"<think>{CALL}")[0]


def source_of(family, response_template=None):
    """Returns a byte tokenizer's model with TRL's copy of a family's chat template, and its stop tokens."""
    source, stops = Pretrained("tiny-random:llama"), ["<|call|>", "<|return|>", "<turn|>", "<|tool_response>"]
    tokenizer = source.tokenizer
    tokenizer.chat_template = resources.files("trl").joinpath(f"chat_templates/{family}.jinja").read_text()
    tokenizer.add_tokens([*stops, *re.findall(r'<\|[\w"]+\|?>|<\w+\|>', tokenizer.chat_template)])
    tokenizer.response_template = response_template
    return source, tokenizer.convert_tokens_to_ids(stops)


@pytest.mark.hub
@pytest.mark.parametrize("family", ["gptoss", "gemma4"])
def test_a_format_that_is_not_built_in_is_refused_without_a_response_template(family):
    with pytest.raises(UserError, match="tiny-random:llama writes tool calls in another format"):
        Chat(*source_of(family), with_tools=True)


@pytest.mark.hub
def test_gemma_4s_calls_are_read_and_each_result_has_its_tools_name():
    from trl.chat_template_utils import gemma4_template

    source, stops = source_of("gemma4", gemma4_template)
    chat = Chat(source, stops, with_tools=True)
    calls = '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|><|tool_call>call:g{}<tool_call|><|tool_response>'
    ids = source.encode_continuation(calls)
    message, _ = chat.message(ids, "<|turn>model\n", tools_with())
    functions = [call["function"] for call in message["tool_calls"]]
    assert functions == [{"name": "f", "arguments": {"a": "x"}}, {"name": "g", "arguments": {}}]
    results = [{"role": "tool", "name": name, "content": "1"} for name in "fg"]
    assert re.findall(r"response:(\w)", chat.decode(chat.after_turn(results, {}, ids[-1]))) == ["f", "g"]


@pytest.mark.hub
def test_gpt_oss_needs_a_response_template_that_reads_the_name_after_the_channel():
    from trl.chat_template_utils import gptoss_template

    def chat_for(opening):
        fields = gptoss_template["fields"]
        fields = fields | {"tool_calls": fields["tool_calls"] | {"open_pattern": opening}}
        return Chat(*source_of("gptoss", gptoss_template | {"fields": fields}), with_tools=True)

    with pytest.raises(UserError, match=r"finds no tool call in '<.channel.>commentary to="):
        chat_for(r"to=functions\.(?P<name>\w+)<\|channel\|>commentary json<\|message\|>")
    chat_for(r"to=functions\.(?P<name>\w+).*?<\|message\|>")


def test_a_response_template_that_misses_the_chat_templates_calls_is_refused():
    source = Pretrained("tiny-random:llama")
    tokenizer = source.tokenizer
    if "tools" not in inspect.signature(tokenizer.parse_response).parameters:
        pytest.skip("this version of Transformers reads no response template")
    tokenizer.chat_template = JSON_TAGS
    tokenizer.response_template = {"start_anchor": "<eos>", "fields": {"content": {"content": "text"}}}
    with pytest.raises(UserError, match="`response_template` of tiny-random:llama finds no tool call"):
        Chat(source, source.stop_tokens, with_tools=True)


TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
TEXTS = [
    "None",
    "null",
    "True",
    "false",
    "0",
    "1",
    "-7",
    "3.10",
    "5.0",
    "1e3",
    "1e999",
    "nan",
    "007",
    "1_0",
    "_",
]
TEXTS += ["9" * 30, "", " a\nb ", " 4 ", "[1, 2]", '["1"]', '{"k": 1}', "[1", '"q"', "é", "</think>", "}"]
NOISE = [*TAGS, "Hello", " there ", "\n", "\n\n", "{", "}", "</function>", "</parameter>", "<function=f>"]


def random_schema(rng):
    union = [{"type": name} for name in rng.sample(TYPES, 2)]
    forms = [
        {},
        {"type": rng.choice(TYPES)},
        {"type": rng.sample(TYPES, 3)},
        {"anyOf": union},
        {"oneOf": union},
    ]
    return rng.choice(forms) | rng.choice([{}, {"nullable": True}])


def random_call(rng, family):
    name, keys = rng.choice("fffg"), rng.sample("abcd", rng.randrange(5))
    if family == "qwen3_5":
        return function_call(name, {key: rng.choice(TEXTS) for key in keys})
    values = {key: rng.choice([*TEXTS, 3, 2.5, None, True, rng.sample(TEXTS, 2), [["1"]]]) for key in keys}
    values = rng.choice([values] * 9 + [None, "{}", [1]])
    if family == "llama3":
        return json.dumps({"name": name, "parameters": values})
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': values})}\n</tool_call>"


def random_turn(rng, family, tokenizer):
    """Calls, reasoning and noise. A piece may be cut short, or spelled letter by letter."""
    ids = []
    for _ in range(rng.randint(1, 3)):
        call = random_call(rng, family)
        piece = rng.choice(
            [call] * 5 + [*rng.sample(NOISE, 2), "<think>Hm.</think>\n", f"<think>{call}</think>"]
        )
        piece = piece[: rng.randrange(len(piece))] if rng.random() < 0.1 else piece
        for part in piece if rng.random() < 0.1 else [piece]:
            ids += tokenizer.encode(part)
    return [*ids, tokenizer.eos_token_id]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("family", "template", "end"),
    [
        ("qwen3", "qwen3", "<|im_end|>"),
        ("qwen3_5", "qwen3_5_think", "<|im_end|>"),
        ("llama3", "llama3_1", "<|eot_id|>"),
    ],
)
def test_random_turns_and_schemas_are_read_as_transformers_reads_them(family, template, end):
    from trl.chat_template_utils import add_response_schema, parse_response

    text = resources.files("trl").joinpath(f"chat_templates/{template}.jinja").read_text()
    (chat, tokenizer), rng, calls = chat_with(text, end), random.Random(0), 0
    theirs = add_response_schema(chat_with(text, end)[1])
    question = [{"role": "user", "content": "?"}]
    prompts = [
        tokenizer.apply_chat_template(
            question, add_generation_prompt=True, tokenize=False, enable_thinking=on
        )
        for on in (True, False)
    ]
    for _ in range(1000):
        tools, prompt = tools_with(**{key: random_schema(rng) for key in "abc"}), rng.choice(prompts)
        ids = random_turn(rng, family, tokenizer)
        expected = parse_response(theirs, ids, tokenizer.encode(prompt), tools)
        if reasoning := expected.pop("reasoning_content", "").removesuffix(end).strip():
            expected["reasoning_content"] = reasoning
        message, _ = chat.message(ids, prompt, tools)
        assert json.dumps(message, sort_keys=True) == json.dumps(expected, sort_keys=True), chat.decoded(ids)
        calls += "tool_calls" in message
    assert calls > 200
