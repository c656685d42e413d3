"""Random conversations, pairs and prompts, and the rows that hold them in every layout.

`written(sample(rng, kind))` maps each layout that can express the sample to its row.
"""

import json
from typing import NamedTuple

from rlhf_jax.data import datasets, sources
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.data.layouts import Columns
from rlhf_jax.tasks import TASKS

KINDS = ("demonstrations", "pairs", "prompts")
CHATML = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<eos>\n{% endfor %}"
    "{{ '<a>' if add_generation_prompt }}"
)
WITH_TOOLS = "{% for t in tools or [] %}<d>{{ t | tojson }}{% endfor %}" + CHATML.replace(
    "<eos>",
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<eos>",
)
WORDS = ("kiln", "Zürich", "雨", "7", 'a "b"', "x,y", "c;d", "e\tf", "g\nh", "i\\j", "{k}", "it's", "🙂")
PARAMETERS = {"convert": {"amount": 12, "unit": "mph"}, "lookup": {"words": ["é", 'a "b"']}, "clock": {}}


def chat(*texts, first=0):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts, first)]


def prepared(
    model, rows, task="prompts", limit=100, side="left", kind="prompts", response=50, columns=(), **more
):
    source = rows if isinstance(rows, sources.Source) else sources.from_rows(rows, "rows")
    encoder = Encoder(model, kind, TASKS[task].prepare, limit, response, side, **more)
    return datasets.load(source, Columns(columns), encoder)


def encoded(model, rows, kind):
    """The ids and masks of rows or a `sources.Source`, with limits that cut nothing."""
    data = prepared(model, rows, kind=kind, limit=5000, response=5000)
    return [(x.prompt, x.responses, x.trained) for x in data.items]


def shown(model, example):
    """The prompt, then each response with its trained tokens in brackets."""
    sides = [
        "".join(
            f"[{text}]" if on else text
            for text, on in zip(map(model.tokenizer.decode, ids), flags, strict=True)
        )
        for ids, flags in zip(example.responses, example.trained, strict=True)
    ]
    return model.tokenizer.decode(example.prompt) + "|".join(sides).replace("][", "")


class Sample(NamedTuple):
    system: str | None
    tools: list  # of bare definitions
    turns: list  # messages in normal form, up to the user's last
    replies: list  # texts: none for a prompt, one for a conversation, two for a pair


def sample(rng, kind, tools=True):
    def text():
        return " ".join(["so", *rng.choices(WORDS, k=rng.randint(1, 3)), "on"])

    names = rng.sample(sorted(PARAMETERS), rng.randint(1, 2)) if tools and rng.random() < 0.5 else []
    turns = []
    for _ in range(rng.randint(bool(names), 2)):
        turns += chat(text())
        if names:
            function = {"name": (name := rng.choice(names)), "arguments": PARAMETERS[name]}
            calls = [{"type": "function", "function": function}]
            turns += [
                {"role": "assistant", "content": "", "tool_calls": calls},
                {"role": "tool", "content": text()},
            ]
        turns += chat(text(), first=1)
    definitions = [
        {
            "name": name,
            "parameters": {"type": "object", "properties": {x: {"title": x} for x in PARAMETERS[name]}},
        }
        for name in names
    ]
    replies = [f"{start} {text()}" for start in ("yes", "no")][
        : {"prompts": 0, "demonstrations": 1}.get(kind, 2)
    ]
    return Sample(rng.choice([None, text()]), definitions, turns + chat(f"{text()}\n{text()}"), replies)


def written(sample):
    rows = {name: write(sample) for name, write in LAYOUTS.items()}
    rows = {name: {k: v for k, v in row.items() if v} for name, row in rows.items() if row}
    return rows | {f"{name}, as JSON text": as_text(row) for name, row in rows.items()}


def as_text(row):
    """As a table's cells hold it."""
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in row.items()}


def _tools(s):
    return [{"type": "function", "function": tool} for tool in s.tools]


def _prompt(s):
    return [{"role": "system", "content": s.system}] * bool(s.system) + s.turns


def _whole(s, column, prompt, write):
    """Whole chats: one in `column`, or a pair of them."""
    chats = [[*map(write, prompt + chat(x, first=1))] for x in s.replies] or [[*map(write, prompt)]]
    return dict(zip(("chosen", "rejected") if len(chats) == 2 else [column], chats, strict=True))


def _messages(s):
    return _whole(s, "messages", _prompt(s), dict) | {"tools": _tools(s)}


def _system_column(s):
    return _whole(s, "messages", s.turns, dict) | {"system": s.system, "tools": _tools(s)}


def _split(s):
    """With a completion, only the last reply is trained."""
    if len(s.replies) == 1 and len(s.turns) > 1:
        return None
    names = ("chosen", "rejected") if len(s.replies) == 2 else ["completion"]
    return {"prompt": _prompt(s), "tools": _tools(s)} | dict(zip(names, s.replies, strict=False))


def _openai_message(message):
    role, text = message["role"].replace("system", "developer"), message["content"]
    if not (calls := message.get("tool_calls")):
        return {"role": role, "content": [{"type": "text", "text": part} for part in (text[:2], text[2:])]}
    function = calls[0]["function"] | {"arguments": json.dumps(calls[0]["function"]["arguments"])}
    return {
        "role": role,
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }


def _openai(s):
    if len(s.replies) < 2:
        return _whole(s, "messages", _prompt(s), _openai_message) | {"tools": _tools(s)}
    given = {"messages": [*map(_openai_message, _prompt(s))], "tools": _tools(s), "parallel_tool_calls": True}
    better, worse = (chat(text, first=1) for text in s.replies)
    return {"input": given, "preferred_output": better, "non_preferred_output": worse}


def _openai_functions(s):
    def write(message):
        if "tool_calls" in message:
            return {
                "role": "assistant",
                "function_call": _openai_message(message)["tool_calls"][0]["function"],
            }
        return message | {"role": "function", "name": "f"} if message["role"] == "tool" else message

    return _whole(s, "messages", _prompt(s), write) | {"functions": s.tools}


def _sharegpt(s):
    def write(message):
        if "tool_calls" in message:
            return {"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])}
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}[message["role"]]
        return {"from": speaker, "value": message["content"]}

    row = {"system": s.system, "tools": s.tools and json.dumps(s.tools)}
    if len(s.replies) < 2:
        return row | _whole(s, "conversations", s.turns, write)
    better, worse = ({"from": "gpt", "value": text} for text in s.replies)
    return row | {"conversations": [*map(write, s.turns)], "chosen": better, "rejected": worse}


def _alpaca(s):
    if s.tools:
        return None
    *earlier, last = (message["content"] for message in s.turns)
    instruction, _, rest = last.partition("\n")
    history = [earlier[i : i + 2] for i in range(0, len(earlier), 2)]
    answers = dict(
        zip(("chosen", "rejected") if len(s.replies) == 2 else ["output"], s.replies, strict=False)
    )
    return {"instruction": instruction, "input": rest, "system": s.system, "history": history} | answers


LAYOUTS = {
    "messages": _messages,
    "system column": _system_column,
    "prompt and replies": _split,
    "OpenAI": _openai,
    "OpenAI's functions": _openai_functions,
    "ShareGPT": _sharegpt,
    "Alpaca": _alpaca,
}
