"""Conversations in every layout, the rewriter's input, and the official metrics."""

import json

import jax
import numpy as np
import pytest
from support import ROOT

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.run.prepare import set_up
from rlhf_jax.run.session import session
from rlhf_jax.tasks.rewriting import metrics, rewriter
from rlhf_jax.tasks.rewriting.reader import query_of
from rlhf_jax.tasks.rewriting.turns import turns

STORY = "The mill is red. It grinds rye."
COQA = {
    "source": "cnn",
    "id": "c1",
    "story": STORY,
    "questions": [{"input_text": "What is red?", "turn_id": 1}, {"input_text": "It grinds?", "turn_id": 2}],
    "answers": [
        {"input_text": "the mill", "span_start": 0, "span_end": 15, "turn_id": 1},
        {"input_text": "rye", "span_start": 17, "span_end": 30, "turn_id": 2},
    ],
    "additional_answers": {"0": [{"input_text": "mill"}, {"input_text": "grain"}]},
}
COQA_HUB = {
    "source": "cnn",
    "story": STORY,
    "questions": ["What is red?", "It grinds?"],
    "answers": {"input_text": ["the mill", "rye"], "answer_start": [0, 17], "answer_end": [15, 30]},
}
ASKED = [("What is red?", "The mill", 0), ("Who owns it?", "CANNOTANSWER", 32), ("It grinds?", "rye", 27)]
QUAC = {
    "title": "Mill",
    "section_title": "Use",
    "paragraphs": [
        {
            "id": "C_1",
            "context": STORY + " CANNOTANSWER",
            "qas": [
                {
                    "id": f"C_1_q#{i}",
                    "question": question,
                    "answers": [{"text": text, "answer_start": at}],
                    "orig_answer": {"text": text, "answer_start": at},
                }
                for i, (question, text, at) in enumerate(ASKED)
            ],
        }
    ],
}
QUAC_HUB = {
    "dialogue_id": "C_1",
    "wikipedia_page_title": "Mill",
    "section_title": "Use",
    "context": STORY + " CANNOTANSWER",
    "turn_ids": [f"C_1_q#{i}" for i in range(3)],
    "questions": [x[0] for x in ASKED],
    "answers": {"texts": [[x[1]] for x in ASKED], "answer_starts": [[x[2]] for x in ASKED]},
    "orig_answers": {"texts": [x[1] for x in ASKED], "answer_starts": [x[2] for x in ASKED]},
}
CANARD = {
    "History": ["Mill", "Use", "What is red?", "The mill"],
    "QuAC_dialog_id": "C_1",
    "Question": "It grinds?",
    "Question_no": 3,
    "Rewrite": "The mill grinds?",
}
QRECC = {
    "Context": ["What is red?", "The mill"],
    "Question": "It grinds?",
    "Rewrite": "The mill grinds?",
    "Answer": "Rye.",
    "Conversation_no": 0,
    "Turn_no": 2,
}
LAST_PROMPT = "<speaker1>What is red?<speaker2>The mill<speaker1>It grinds?<bos>"


def case(name):
    return json.loads((ROOT / "tests" / "vectors" / f"{name}_metrics.json").read_text())["cases"][0]


def examples(source, name="ppo_rewrite_coqa", **overrides):
    config = rlhf_jax.load_config(f"configs/{name}.py:tiny", **{"data.max_prompt_length": 99} | overrides)
    with session(config):
        return set_up(config, {"train": source}, "inspect").data.splits["train"]


def means(turns, answers):
    records = [turn | {"answer": answer} for turn, answer in zip(turns, answers, strict=True)]
    return {name: np.nanmean(x) for name, x in metrics.score_records(records).items()}


@pytest.mark.vectors
def test_coqa_metrics():
    given, expected = case("coqa")["inputs"]["turns"], case("coqa")["expected"]
    for turn, right in zip(given, expected["per_turn"], strict=True):
        said, references = turn["prediction"], turn["references"]
        assert " ".join(metrics.words(said)) == right["normalized_prediction"]
        assert metrics.f1(said, references[0]) == pytest.approx(right["f1_first_reference"])
        assert metrics.coqa_scores(said, references) == pytest.approx({"f1": right["f1"], "em": right["em"]})
    rows = [turn | {"style": "coqa", "answers": turn["references"]} for turn in given]
    found = means(rows, [turn["prediction"] for turn in given])
    for group, right in expected["summary"].items():
        for name in ("f1", "em"):
            ours = found.get(name if group == "overall" else f"{name}/{group}")
            assert ours == (pytest.approx(right[name], abs=0.005) if right["turns"] else None)


@pytest.mark.vectors
def test_quac_metrics():
    given, expected = case("quac")["inputs"]["dialogues"], case("quac")["expected"]
    rows = [
        turn | {"style": "quac", "answers": turn["references"], "conversation_id": str(i)}
        for i, dialogue in enumerate(given)
        for turn in dialogue
    ]
    for turn, right in zip(rows, (x for dialogue in expected["per_question"] for x in dialogue), strict=True):
        references = metrics.quac_references(turn["answers"])
        assert references == right["cleaned_references"]
        assert metrics.human_f1(references) == pytest.approx(right["human_f1"])
        scores = metrics.quac_scores(turn["prediction"], turn["answers"])
        assert scores == pytest.approx({"f1": right["f1"], "em": right["em"]})
    found, right = (
        means(rows, [turn["prediction"] for turn in rows]),
        expected["validation"] | expected["official"],
    )
    names = {
        "em": "exact_match",
        "heq_q": "HEQ",
        "heq_d": "DHEQ",
        "unanswerable_accuracy": "unanswerable_acc",
    }
    for name in ("f1", "unfiltered_f1", "human_f1", *names):
        assert found[name] == pytest.approx(right[names.get(name, name)])


def test_a_question_without_agreement_or_without_an_answer_is_skipped():
    turn = {"style": "quac", "answers": ["red", "rye"], "conversation_id": "a"}
    agreed = turn | {"answers": ["red"], "conversation_id": "b"}
    scores = metrics.score_records([turn | {"answer": "blue"}, agreed, None, agreed | {"answer": "blue"}])
    np.testing.assert_array_equal(scores["f1"], [np.nan, np.nan, np.nan, 0])
    np.testing.assert_array_equal(scores["heq_d"], [100, np.nan, np.nan, 0])


def test_coqa_in_both_layouts():
    official, hub = turns(COQA), turns(COQA_HUB)
    odd = [{"input_text": "a", "span_start": None}, {"input_text": "b", "span_start": "1", "span_end": 5.0}]
    assert [turn["rationale"] for turn in turns(COQA | {"answers": odd})] == [None, [1, 5]]
    assert [turn["answers"] for turn in official] == [["the mill", "mill"], ["rye", "grain"]]
    for first, second in (official, hub):
        assert (first["history"], second["history"]) == ([], ["What is red?", "the mill"])
        assert (second["turn_id"], second["source"], second["rationale"]) == (2, "cnn", [17, 30])


@pytest.mark.parametrize("record", [QUAC, QUAC_HUB])
def test_quac_leaves_unanswerable_turns_out_of_the_history(record):
    first, unanswerable, last = (x.row for x in examples([record]))
    assert first["prompt"] == "<speaker1>Mill<speaker2>Use<speaker1>What is red?<bos>"
    assert (unanswerable["span"], unanswerable["answers"]) == (None, ["CANNOTANSWER"])
    assert (last["prompt"], last["passage"], last["span"]) == (LAST_PROMPT, STORY, [27, 30])
    assert rewriter.turn_key(last) == rewriter.turn_key(turns(CANARD)[0])


@pytest.mark.parametrize("record", [CANARD, QRECC])
def test_sft_trains_the_rewrite_and_its_end_alone(record):
    [example] = examples([record], "sft_rewrite")
    decode = Pretrained("tiny-random:gpt2", added_tokens=rewriter.TOKENS).tokenizer.decode
    assert (decode(example.prompt), decode(example.responses[0])) == (LAST_PROMPT, "The mill grinds?<eos>")
    assert len(example.prompt) == 4 + len("What is red?The millIt grinds?")


def test_files_and_a_table_of_turns(tmp_path):
    (tmp_path / "coqa.json").write_text(
        json.dumps({"version": "1.0", "data": [COQA, COQA | {"id": "c2", "story": STORY + "!"}]})
    )
    data = examples(tmp_path / "coqa.json")
    assert [len({x.row["conversation_id"] for x in part}) for part in data.split(0.5)] == [1, 1]
    assert [len(part) for part in data.split(0.5)] == [2, 2]
    (tmp_path / "turns.csv").write_text(
        f'Passage,History,Question,Answers\n{STORY},"[ ""What is red?"", ""The mill""]",It grinds?,3.50\n'
    )
    [example] = examples(tmp_path / "turns.csv")
    assert (example.row["prompt"], example.row["answers"]) == (LAST_PROMPT, ["3.50"])
    [turn] = turns({"question": "When?", "passage": STORY, "answers": "[1902, 3.50]", "Hints": ["a"]})
    assert (turn["answers"], turn["Hints"]) == (["1902", "3.50"], ["a"])


def test_conversations_without_ids_on_one_passage_stay_apart_but_share_a_split():
    qas = QUAC["paragraphs"][0]["qas"]
    data = examples([{"paragraphs": [{"context": STORY, "qas": part}]} for part in (qas[:1], qas[2:])])
    assert len({x.row["conversation_id"] for x in data}) == 2
    assert len(set(data.index["topic"])) == 1


def test_the_pretraining_mix_trains_rewrites(tmp_path):
    (tmp_path / "qrecc.json").write_text(json.dumps([QRECC]))
    mix = {"data": tmp_path / "qrecc.json", "coef": 0.1}
    config = rlhf_jax.load_config("configs/ppo_rewrite_coqa.py:tiny", pretraining=mix)
    with session(config):
        [example] = set_up(config, {"train": None}, "train").data.others["pretraining.data"]
    assert (example.row["prompt"], example.row["completion"]) == (LAST_PROMPT, QRECC["Rewrite"])


@pytest.mark.parametrize(
    "limit, prompt",
    [
        (34, LAST_PROMPT),
        (33, "<speaker1>is red?<speaker2>The mill<speaker1>It grinds?<bos>"),
        (17, "<speaker2>mill<speaker1>It grinds?<bos>"),
        (11, "<speaker1>grinds?<bos>"),
    ],
)
def test_a_long_prompt_loses_its_oldest_words(limit, prompt):
    [example] = examples([CANARD], "sft_rewrite", **{"data.max_prompt_length": limit})
    assert (example.row["prompt"], example.prompt_cut) == (prompt, 34 - len(example.prompt))


def test_the_reader_hears_the_newest_first_with_the_rewrite_in_place_of_the_question():
    turn = {"history": ["q1", "a1", "q2", "a2"], "style": "coqa"}
    assert query_of(turn, "new", True) == "new a2 q2 a1 q1"
    assert query_of(turn | {"style": "quac"}, "new", True) == "new a2 q2"
    assert query_of(turn, "new", False) == "new"
    assert query_of(turn, "word " * 99, True).split()[98:] == ["word", "a2"]
    assert turn["history"] == ["q1", "a1", "q2", "a2"]


@pytest.mark.slow
def test_token_types_follow_the_speakers():
    source = Pretrained("tiny-random:gpt2", added_tokens=rewriter.TOKENS, type_markers=rewriter.TYPE_MARKERS)
    texts = ["<speaker1>a<speaker2>bc<speaker1>d<bos>", "x<speaker2>y<speaker1>"]
    plain = Sequences.from_lists([source.encode_prompt(text) for text in texts], [[[70, 71]], [[72, 73]]])
    model = Transformer(source.arch)
    typed = model.typed(plain)
    assert typed.prompt_types.tolist() == [[0, 0, 1, 1, 1, 0, 0, 1], [0, 0, 0, 0, 0, 1, 1, 0]]
    assert typed.response_types.tolist() == [[[1, 1]], [[0, 0]]]
    untyped, params = Transformer(Pretrained(source.name, added_tokens=rewriter.TOKENS).arch), source.load()
    ours = jax.jit(model.hidden)(params, plain)
    np.testing.assert_allclose(ours, jax.jit(untyped.hidden)(params, typed), atol=1e-5)
    assert abs(ours - jax.jit(untyped.hidden)(params, plain)).max() > 1e-2


@pytest.mark.parametrize(
    "record, name, message",
    [
        ({"text": "a"}, "sft_rewrite", r"train\[0\]: the row is no conversation"),
        (COQA, "sft_rewrite", "turn 1 has no `rewrite`"),
        (CANARD, "ppo_rewrite_coqa", "no `passage`"),
        (COQA | {"answers": COQA["answers"][:1]}, "ppo_rewrite_coqa", "2 questions, but not as many answers"),
        (COQA | {"questions": [{}, {}]}, "ppo_rewrite_coqa", "looks like CoQA, but it lacks 'turn_id'"),
        (COQA | {"story": " "}, "ppo_rewrite_coqa", "an empty passage"),
        (QUAC_HUB | {"context": "Other."}, "ppo_rewrite_coqa", "'The mill' is not in its passage"),
        (CANARD | {"Rewrite": ""}, "sft_rewrite", "no `rewrite`"),
        (CANARD | {"History": None}, "sft_rewrite", "turn 3, but has no `history`"),
        (QRECC | {"Context": STORY}, "sft_rewrite", "`context` is one text"),
        (CANARD | {"History": [None]}, "sft_rewrite", "`history` of turn 3 holds None"),
        (CANARD | {"History": "['a']"}, "sft_rewrite", "not a JSON list"),
    ],
)
def test_bad_rows(record, name, message):
    with pytest.raises(UserError, match=message):
        examples([record], name)
