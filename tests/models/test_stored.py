"""XLA's CPU backend must not repeat work that grows with a model's depth."""

import jax
import pytest

from rlhf_jax.arrays import sharding
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer


@pytest.mark.skipif(sharding.platform() != "cpu", reason="needs a CPU")
def test_a_cpu_computes_residual_sums_and_rotary_tables_once():
    def counts(layers):
        source = Pretrained(f"tiny-random:llama,num_hidden_layers={layers}")
        program = jax.jit(Transformer(source.arch).hidden).lower(source.shapes(), Sequences.blank(2, 9, 2, 5))
        text = program.compile().as_text()
        return text.count(" add("), text.count(" cosine(")

    sums, tables = zip(*map(counts, (2, 4, 6)), strict=True)
    assert sums[2] - sums[1] == sums[1] - sums[0] > 0 and tables[2] == tables[0] > 0
