"""The reader's windows and spans against Transformers' tokenizer and logits.

RLHF_JAX_PASSAGES may name CoQA or QuAC files, separated by commas, to read in place of the built-in passages.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from rlhf_jax.data.sources import open_source
from rlhf_jax.tasks.rewriting.reader import ReaderSettings, query_of
from rlhf_jax.tasks.rewriting.rewriter import ReaderReward
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER, as_quac, turns

pytestmark = pytest.mark.hub


def questions():
    if files := os.environ.get("RLHF_JAX_PASSAGES"):
        records = [list(open_source(Path(name)).records())[:6] for name in files.split(",")]
        return [turn for part in records for row, _ in part for turn in turns(row)[:2]]
    stories = [turns(row) for row in as_quac("validation")[:12]]
    joined = "\n\n".join(story[0]["passage"] for story in stories)
    return stories[0][:3] + [stories[i][0] | {"passage": joined} for i in (0, 5, 11)]


def their_answer(model, tokenizer, query, passage):
    """The windows' ids, and the best span by trying every pair of the 20 best starts and ends."""
    import torch

    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True, "truncation": "only_second"}
    windows = tokenizer(query, passage, max_length=512, stride=128, **options)
    offsets, context, logits = windows["offset_mapping"], {}, []
    inside = [[i for i, part in enumerate(windows.sequence_ids(n)) if part == 1] for n in range(len(offsets))]
    for n, places in enumerate(inside):
        inputs = {
            name: torch.tensor([windows[name][n]]) for name in tokenizer.model_input_names if name in windows
        }
        with torch.no_grad():
            found = model(**inputs)
        logits.append((found.start_logits[0].numpy(), found.end_logits[0].numpy()))
        for i in places:
            context.setdefault(offsets[n][i], {})[n] = min(i - places[0], places[-1] - i) + 0.01 * len(places)
    spans = [
        (start[i] + end[j], passage[offsets[n][i][0] : offsets[n][j][1]].strip())
        for n, (start, end) in enumerate(logits)
        for i in set(np.argsort(start)[-20:]) & set(inside[n])
        for j in set(np.argsort(end)[-20:]) & set(inside[n])
        if i <= j < i + 50 and max(context[offsets[n][i]], key=context[offsets[n][i]].get) == n
    ]
    null = min(start[0] + end[0] for start, end in logits)
    return windows["input_ids"], max(spans)[1] if spans and max(spans)[0] >= null else None


@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-cased-distilled-squad", "deepset/roberta-base-squad2"]
)
def test_spans(name):
    import transformers

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name).eval()
    tokenizer, asked = transformers.AutoTokenizer.from_pretrained(name), questions()
    reward, lengths = ReaderReward(name, ReaderSettings(batch_size=1), "float32"), []
    answers = reward.answers(asked, [turn["question"] for turn in asked])
    for turn, ours in zip(asked, answers, strict=True):
        ids, theirs = their_answer(model, tokenizer, query_of(turn, turn["question"], True), turn["passage"])
        assert [window.ids for window in reward.reader.windows(turn, turn["question"])] == ids
        assert ours == (theirs or NO_ANSWER[turn["style"]])
        lengths.append(len(ids))
    print(f"{len(asked)} questions, {sum(n > 1 for n in lengths)} with several windows: {answers}")
    assert max(lengths) > 1 and set(answers) - set(NO_ANSWER.values())
