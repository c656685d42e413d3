"""A CPU computes the rotary sines and cosines once, whatever the model's depth."""

import jax
import pytest

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding


@pytest.mark.skipif(sharding.platform() != "cpu", reason="needs a CPU")
def test_more_layers_compute_no_more_cosines():
    def cosines(layers):
        source = Pretrained(f"tiny-random:llama,num_hidden_layers={layers}")
        program = jax.jit(Transformer(source.arch).hidden).lower(source.shapes(), Sequences.blank(8, 9, 8, 9))
        return program.compile().as_text().count(" cosine(")

    assert cosines(3) == cosines(2) > 0
