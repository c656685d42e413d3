"""The same random conversations, pairs and prompts, in every layout and each way of storing lists."""

import random

import pytest
from dialects import KINDS, LAYOUTS, WITH_TOOLS, encoded, sample, written
from formats import WRITERS

from rlhf_jax.data.sources import open_source
from rlhf_jax.hf.pretrained import Pretrained


@pytest.fixture(scope="module")
def model():
    model = Pretrained("tiny-random:gpt2")
    model.tokenizer.chat_template = WITH_TOOLS
    return model


@pytest.fixture(scope="module")
def cases(model):
    """Maps (kind, layout) to rows in that layout, and the ids and masks that they have as plain messages."""
    rng, cases = random.Random(0), {}
    for kind in KINDS:
        samples = [written(sample(rng, kind, tools=i % 4)) for i in range(12)]
        for layout in LAYOUTS:
            if able := [rows for rows in samples if layout in rows]:
                expected = encoded(model, [rows["messages"] for rows in able], kind)
                cases[kind, layout] = [rows[layout] for rows in able], expected
    assert {layout for _, layout in cases} == LAYOUTS.keys()
    return cases


@pytest.mark.parametrize(
    "name", ["jsonl", "csv", "xlsx", "parquet", "parquet with the json type", "saved dataset"]
)
def test_ids_and_masks_depend_on_neither_layout_nor_format(model, cases, name, tmp_path):
    for (kind, layout), (rows, expected) in cases.items():
        (folder := tmp_path / kind / layout).mkdir(parents=True)
        assert encoded(model, open_source(WRITERS[name](rows, folder)), kind) == expected, (kind, layout)
