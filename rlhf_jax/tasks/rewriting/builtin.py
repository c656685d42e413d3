"""Built-in conversations: a model-written set in CoQA and QuAC layouts, and a templated set."""

import random

from rlhf_jax.data.layouts import Row
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER
from rlhf_jax.tasks.task import shipped_rows


def as_coqa(split: str) -> list[Row]:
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
    """Converts to QuAC's layout. An answer that is not a span of the passage is replaced by its rationale."""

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
# A fact about a ship, the question that asks for it, and its possible values.
_FACTS = (
    ("was built in {}", "When was it built?", "1871 1884 1893 1902 1915 1926 1938 1947"),
    ("carries {}", "What does it carry?", "timber coal wheat salt wool tea iron sugar"),
    ("sails to {}", "Where does it sail to?", "Norway Spain Canada Brazil Egypt Japan Chile India"),
)


def pronouns(split: str) -> list[Row]:
    """Returns questions about "it", which refers to the first of two ships compared in the history."""
    draw, rows = random.Random(split).random, []  # `random()` is stable across Python versions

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
