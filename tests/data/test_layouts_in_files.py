"""The same random conversations, pairs and prompts, in every layout and every file format."""

import random

import pytest
from dialects import KINDS, LAYOUTS, WITH_TOOLS, encoded, sample, written
from formats import WRITERS

from rlhf_jax.data.sources import open_source
from rlhf_jax.hf.pretrained import Pretrained


@pytest.mark.parametrize("name", WRITERS)
def test_ids_and_masks_depend_on_neither_layout_nor_format(name, tmp_path):
    model, rng, used = Pretrained("tiny-random:gpt2"), random.Random(name), set()
    model.tokenizer.chat_template = WITH_TOOLS
    for kind in KINDS:
        samples = [written(sample(rng, kind, tools=i % 4)) for i in range(16)]
        for layout in LAYOUTS:
            if not (able := [rows for rows in samples if layout in rows]):
                continue
            (folder := tmp_path / kind / layout).mkdir(parents=True)
            path = WRITERS[name]([rows[layout] for rows in able], folder)
            expected = encoded(model, [rows["messages"] for rows in able], kind)
            assert encoded(model, open_source(path), kind) == expected, (kind, layout)
            used.add(layout)
    assert used == LAYOUTS.keys()
