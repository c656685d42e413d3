"""`configs/ppo_tldr.py:pythia_1b` on tiny stand-ins."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import lines, nudged

import rlhf_jax
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.rewards.classifier import ClassifierReward

ROWS = [
    {"prompt": f"SUBREDDIT: r/a\n\nTITLE: {i}\n\nPOST: b\n\nTL;DR:", "completion": " c"} for i in range(8)
]


def stand_in(folder, use, layout="score"):
    """A tiny Pythia in a PyTorch file, as the published models are."""
    import torch

    source = Pretrained("tiny-random:gpt_neox", use)
    export(source, nudged(source.load(), 0.1), folder)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    if layout == "scalar_head":
        tensors = {
            k.replace("gpt_neox.", "lm_backbone.").replace("score.", "scalar_head."): x
            for k, x in tensors.items()
        }
        tensors["scalar_head.bias"] = np.array([0.5], np.float32)
        config = {"base_config": json.loads((folder / "config.json").read_text()), "bias": 2.0}
        (folder / "config.json").write_text(json.dumps(config))
    torch.save({name: torch.tensor(x) for name, x in tensors.items()}, folder / "pytorch_model.bin")
    return str(folder)


@pytest.mark.hub
def test_the_recipe_trains_on_stand_ins(tmp_path):
    reward = stand_in(tmp_path / "reward", "classifier", "scalar_head")
    offset = 0.5 - 2.0  # the head's bias, less the one in the config
    config = rlhf_jax.load_config(
        "configs/ppo_tldr.py:pythia_1b",
        model={"name": stand_in(tmp_path / "sft", "lm")},
        reward={"classifier": {"name": reward}},
        generation={"max_new_tokens": 6, "stop_tokens": tuple(range(40))},
        train={"steps": 2, "batch_size": 8},
        log={"quiet": True},
    )
    result = rlhf_jax.train(config, tmp_path / "run", train_data=ROWS, validation_data=ROWS)
    assert result.policy.mesh.shape["fsdp"] == jax.device_count()
    first, second = lines(tmp_path / "run" / "metrics.jsonl")
    assert (
        (first["updates"], second["updates"]) == (4, 4)
        and abs(first["kl"]) < 1e-5
        and first["update_norm"] > 0
    )

    # The reward is the head at the added EOS, and the critic starts as the same function of the same tokens.
    sample = lines(tmp_path / "run" / "samples.jsonl")[0]
    plain = ClassifierReward(stand_in(tmp_path / "plain", "classifier"))
    expected = plain([sample["prompt"]], [sample["completion"] + "<eos>"])[0] + offset
    assert sample["reward"] == pytest.approx(expected, abs=0.05)
    response = [*result.policy.tokenizer.encode(sample["completion"] + "<eos>"), 0]
    assert result.policy.eval([sample["prompt"]], [[response]]).values[0, 0, -1] == pytest.approx(
        expected, abs=0.05
    )
