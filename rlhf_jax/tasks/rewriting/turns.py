"""Parses CoQA, QuAC, CANARD and QReCC, in their official and Hub layouts, into one turn per question.

A turn has `conversation_id`, `turn_id`, `question`, `history` (earlier utterances, oldest first), `heading`
(titles before the history, which only the rewriter reads) and `rewrite`. A turn with a `passage` also has
`answers` (the references), `style` (which dataset's scorer applies), and `span` and `rationale` (character
offsets or None).

The built-in conversations, which are in the same layouts, are at the end.
"""

import hashlib
import json
import random
import re
from collections.abc import Iterator
from typing import Any

from rlhf_jax.data.layouts import Row, plain_name
from rlhf_jax.errors import UserError
from rlhf_jax.tasks.task import shipped_rows

NO_ANSWER = {"coqa": "unknown", "quac": "CANNOTANSWER"}
_BLANK = dict.fromkeys(["passage", "answers", "style", "span", "rationale", "rewrite", "source"])
_OFFSETS = ("span_start", "span_end")
_READ = {
    *_BLANK,
    *("question", "questions", "history", "context", "story", "paragraphs", "answer", "additional_answers"),
    *("orig_answers", "turn_ids", "followups", "yesnos", "truth_rewrite", "prompt", "completion"),
}


def turns(record: Row) -> list[Row]:
    """Splits a conversation into one row per question. Each new row keeps the user's extra columns."""
    row = {plain_name(name): value for name, value in record.items() if value is not None}
    layout = next((read for column, read in _LAYOUTS.items() if column in row), None)
    if layout is None:
        raise UserError(
            f"the row is no conversation: it has values in {list(row)}. Give CoQA, QuAC, CANARD or QReCC, "
            "or one `question` per row, with its `history`."
        )
    try:
        parsed = list(layout(row))
    except UserError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else f"a part is malformed ({error})"
        raise UserError(f"the row looks like {layout.__doc__}, but {problem}.") from None
    if not parsed:
        raise UserError("the conversation has no question.")
    others = {name: value for name, value in record.items() if plain_name(name) not in _READ}
    return [
        _checked(_BLANK | others | {"heading": [], "source": row.get("source")} | turn) for turn in parsed
    ]


def with_passages(record: Row) -> list[Row]:
    """Splits a conversation into turns. Raises a UserError if a turn has no passage."""
    parsed = turns(record)
    if any(turn["passage"] is None for turn in parsed):
        raise UserError("the row has no `passage` for the reader to answer from. Try CoQA or QuAC.")
    return parsed


def subject(turn: Row) -> str:
    """Returns the turn's passage, or else its conversation ID.

    Turns with the same subject are kept together when the data is split into training and validation.
    """
    return turn["passage"] or turn["conversation_id"]


def _coqa(row: Row) -> Iterator[Row]:
    """CoQA"""
    questions, answers = row["questions"], row["answers"]
    if isinstance(answers, dict):  # the hub's layout
        spans = zip(answers["input_text"], answers["answer_start"], answers["answer_end"], strict=True)
        answers = [{"input_text": text, "span_start": start, "span_end": end} for text, start, end in spans]
        questions = [{"input_text": text, "turn_id": i} for i, text in enumerate(questions, 1)]
    additional = [others for others in row.get("additional_answers", {}).values() if others is not None]
    if any(len(x) != len(questions) for x in (answers, *additional)):
        raise UserError(f"the conversation has {len(questions)} questions, but not as many answers.")
    history: list[str] = []
    for question, answer, *others in zip(questions, answers, *additional, strict=True):
        start, end = (-1 if answer.get(name) is None else int(answer[name]) for name in _OFFSETS)
        yield {
            "conversation_id": row.get("id")
            or _digest([row["story"], questions[0]["input_text"], answers[-1]["input_text"]]),
            "turn_id": question["turn_id"],
            "style": "coqa",
            "passage": row["story"],
            "history": history,
            "question": question["input_text"],
            "rewrite": question.get("rewrite"),
            "answers": [x["input_text"] for x in (answer, *others)],
            "rationale": [start, end] if 0 <= start < end else None,
        }
        history = [*history, question["input_text"], answer["input_text"]]


def _quac(row: Row) -> Iterator[Row]:
    """QuAC"""
    heading = [row[name] for name in ("title", "section_title") if row.get(name)]
    for paragraph in row["paragraphs"]:
        passage = paragraph["context"].removesuffix(NO_ANSWER["quac"]).rstrip()
        history: list[str] = []
        for turn in paragraph["qas"]:
            gold = turn.get("orig_answer") or turn["answers"][0]
            answered, start = gold["text"] != NO_ANSWER["quac"], int(gold["answer_start"])
            yield {
                "conversation_id": paragraph.get("id") or _digest([passage, paragraph["qas"]]),
                "turn_id": turn["id"],
                "style": "quac",
                "passage": passage,
                "heading": heading,
                "history": history,
                "question": turn["question"],
                "rewrite": turn.get("rewrite"),
                "answers": [answer["text"] for answer in turn["answers"]],
                "span": _located(passage, gold["text"], start) if answered else None,
            }
            history = [*history, turn["question"], gold["text"]] if answered else history


def _quac_hub(row: Row) -> Iterator[Row]:
    """QuAC from the hub"""
    ids, gold = row["turn_ids"], row["orig_answers"]
    columns = ids, row["questions"], row["answers"]["texts"], gold["texts"], gold["answer_starts"]
    qas = [
        {
            "id": name,
            "question": question,
            "answers": [{"text": reference} for reference in references],
            "orig_answer": {"text": text, "answer_start": start},
        }
        for name, question, references, text, start in zip(*columns, strict=True)
    ]
    paragraph = {"id": row["dialogue_id"], "context": row["context"], "qas": qas}
    return _quac(row | {"title": row.get("wikipedia_page_title"), "paragraphs": [paragraph]})


def _single(row: Row) -> Iterator[Row]:
    """one question with its history"""

    def first(*names: str, default: Any = None) -> Any:
        return next((row[name] for name in names if name in row), default)

    history = _texts(first("history", "context", default=[]))
    if "history" not in row and history == [row.get("context")]:
        raise UserError("`context` is one text, not a list. Call it `passage` or `history` in data.columns.")
    number = first("turn_id", "question_no", "turn_no", default=len(history) // 2 + 1)
    if first("history", "context") is None and isinstance(number, int) and number > 1:
        raise UserError(f"the row is turn {number}, but has no `history`. List what was said before it.")
    default_id = _digest(first("passage", default=[*history, row["question"]][0]))
    turn = {
        "conversation_id": first("conversation_id", "quac_dialog_id", "conversation_no", default=default_id),
        "turn_id": number,
        "history": history,
        "question": row["question"],
        "rewrite": first("rewrite", "truth_rewrite") or None,
    }
    if "passage" in row:
        answers = [x for x in _texts(first("answers", "answer", default=[])) if x != ""]
        turn |= {"style": "coqa", "passage": row["passage"], "answers": answers}
    yield turn | {"span": None, "rationale": None}


# Parsers, keyed by the column that identifies the layout. Error messages quote each parser's docstring.
_LAYOUTS = {"story": _coqa, "paragraphs": _quac, "orig_answers": _quac_hub, "question": _single}


def _texts(value: object) -> list:
    """Converts a list, a JSON list in a table cell, or a single value to a list of strings."""
    if isinstance(value, str) and re.fullmatch(r"""\s*\[\s*(["'\d].*)?\]\s*""", value, re.DOTALL):
        try:
            value = json.loads(value, parse_int=str, parse_float=str)
        except (RecursionError, ValueError):
            raise UserError(f"{value!r:.40} is not a JSON list. Put its texts in double quotes.") from None
    return [str(x) if type(x) in (int, float) else x for x in (value if isinstance(value, list) else [value])]


def _located(passage: str, text: str, start: int) -> list[int]:
    if not (start >= 0 and passage.startswith(text, start)) and (start := passage.find(text)) < 0:
        raise UserError(f"the answer {text!r:.60} is not in its passage.")
    return [start, start + len(text)]


def _checked(turn: Row) -> Row:
    texts = {name: turn[name] or [] for name in ("heading", "history", "answers")}
    texts |= {name: [turn[name]] for name in ("passage", "rewrite") if turn[name] is not None}
    for name, values in (texts | {"question": [turn["question"]]}).items():
        if bad := [x for x in values if not isinstance(x, str)]:
            raise UserError(f"`{name}` of turn {turn['turn_id']} holds {bad[0]!r:.40}, which is not a text.")
    if turn["passage"] is not None and not (turn["passage"].strip() and turn["answers"]):
        raise UserError(f"turn {turn['turn_id']} has an empty passage, or no answer.")
    return turn | {"conversation_id": str(turn["conversation_id"])}


def _digest(text: object) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()[:16]


def as_coqa(split: str) -> list[Row]:
    """Returns the built-in conversations in CoQA's layout. They were written by a language model."""

    def conversation(name: str, row: Row) -> Row:
        questions, answers = [], []
        for i, turn in enumerate(row["turns"], 1):
            start = row["passage"].index(turn["rationale"]) if turn["rationale"] else -1
            end = start + len(turn["rationale"] or "")
            questions.append({"turn_id": i, "input_text": turn["question"], "rewrite": turn["rewrite"]})
            answers.append({"input_text": turn["answer"], "span_start": start, "span_end": end})
        return {"id": name, "story": row["passage"], "questions": questions, "answers": answers}

    return [conversation(f"{split}_{i}", row) for i, row in enumerate(shipped_rows("conversations", split))]


def as_quac(split: str) -> list[Row]:
    """Returns the built-in conversations in QuAC's layout.

    QuAC's answers are passage spans, so a free-form answer is replaced by the span that supports it.
    """

    def answer(passage: str, turn: Row) -> Row:
        if not (rationale := turn["rationale"]):
            return {"text": NO_ANSWER["quac"], "answer_start": -1}
        text = turn["answer"] if turn["answer"] in rationale and turn["answer"] != "no" else rationale
        return {"text": text, "answer_start": passage.index(rationale) + rationale.index(text)}

    def paragraph(name: str, row: Row) -> Row:
        qas = [
            turn | {"id": f"{name}_q#{i}", "answers": [answer(row["passage"], turn)]}
            for i, turn in enumerate(row["turns"])
        ]
        return {"id": name, "context": row["passage"], "qas": qas}

    rows = shipped_rows("conversations", split)
    return [{"paragraphs": [paragraph(f"{split}_{number}", row)]} for number, row in enumerate(rows)]


_SHIPS = {
    "train": "Heron Falcon Otter Comet Willow Badger Swift Pearl Raven Thistle Marlin Aurora Osprey Lark",
    "validation": "Dolphin Meteor Sparrow Lantern Maple Panther Coral Eagle",
}
_COLOURS = "red blue green white black yellow"
# Each entry is a template for a fact about a ship, the question that asks for the fact, and possible answers.
_FACTS = (
    ("was built in {}", "When was it built?", "1871 1884 1893 1902 1915 1926 1938 1947"),
    ("carries {}", "What does it carry?", "timber coal wheat salt wool tea iron sugar"),
    ("sails to {}", "Where does it sail to?", "Norway Spain Canada Brazil Egypt Japan Chile India"),
)


def pronouns(split: str) -> list[Row]:
    """Returns synthetic questions that use "it" for the first of two ships named in the previous question."""
    draw, rows = random.Random(split).random, []  # `random()` gives the same values in every Python version

    def three(values: str) -> list[str]:
        return sorted(values.split(), key=lambda _: draw())[:3]

    for number in range(512 if split == "train" else 128):
        ships, colours, (fact, question, choices) = three(_SHIPS[split]), three(_COLOURS), _FACTS[number % 3]
        values, meant = three(choices), int(3 * draw())
        other, comparison = ships[meant - 1 - int(2 * draw())], three("faster larger heavier longer")[0]
        described = zip(ships, colours, values, strict=True)
        row = {
            "passage": " ".join(f"The {ship} is {x} and {fact.format(y)}." for ship, x, y in described),
            "history": [f"Is the {ships[meant]} {comparison} than the {other}?", "yes"],
            "question": question,
            "rewrite": question.replace(" it ", f" the {ships[meant]} "),
            "answer": values[meant],
        }
        rows.append(row)
    return rows
