"""Every version must resume the workdirs in `stored/`, of toy models with random weights.

Never make an archive again. At a release, `python tests/commands/test_stored_workdirs.py N` adds its own.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from support import PAIRS, PROMPTS, ROOT, small_config, timeless_metrics

import rlhf_jax
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained

STORED = ROOT / "tests" / "stored"
ADAPTIVE = {"kl": {"controller": "horizon", "target": 0.01, "horizon": 10}, "score.scale": "running"}
PPO = {"critic.trunk": "separate", "evaluation": {"every": 1, "best_metric": "reward"}, "user.parity": 2}
# Each is the algorithm, then what sets the run apart.
KINDS = {
    "ppo": PPO | ADAPTIVE,
    "sft_cut_chats": {"data.max_prompt_length": 24, "data.max_completion_length": 8},
    "kto": {"model.lora_rank": 2},
    "distillation": {"teacher.name": "base"},
}
REWARD = """SCALE = 1.0


def even(completions, user):
    return [SCALE * (len(x) % user.parity) for x in completions]
"""


def magnitudes(state):
    """Of every leaf, in any order, so that a migration may rename them."""
    return sorted(
        float(np.abs(np.nan_to_num(x, neginf=0)).sum()) for x in jax.device_get(jax.tree.leaves(state))
    )


def resumed(steps):
    return rlhf_jax.train(rlhf_jax.load_config("run", trust_code=True, train={"steps": steps}), "run")


@pytest.mark.parametrize(
    "archive",
    [
        pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.stem != "release_2_ppo"))
        for x in sorted(STORED.glob("*.zip"))
    ],
)
def test_a_stored_workdir_opens_whole_and_goes_on(tmp_path, monkeypatch, archive):
    shutil.unpack_archive(archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pretrained, "tokenless", set())  # the stored figures include ids that have no token
    expected = json.loads(Path("expected.json").read_text())
    if expected["logprobs"]:
        found = rlhf_jax.Policy.from_pretrained("run/export").eval(["ab"], [[[70, 80]]]).logprobs
        np.testing.assert_allclose(found, expected["logprobs"], atol=1e-4)
    assert magnitudes(resumed(2).state) == pytest.approx(expected["state"], rel=1e-6)
    resumed(3)
    *earlier, last = timeless_metrics(Path("run"))
    assert earlier == expected["metrics"][:2]
    assert {name: last[name] for name in expected["metrics"][2]} == pytest.approx(
        expected["metrics"][2], abs=1e-3
    )


def test_both_releases_have_stored_workdirs():
    assert {path.stem[:9] for path in STORED.glob("*.zip")} == {"release_1", "release_2"}


def store(kind):
    source = Pretrained("tiny-random:gpt2,n_embd=8,n_head=2,n_positions=32")
    config, rows = small_config(kind.partition("_")[0], **KINDS[kind]), PAIRS if kind == "kto" else PROMPTS
    if kind == "sft_cut_chats":
        turns = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi")]
        earlier = [{"role": role, "content": text} for role, text in turns]
        rows = [
            {
                "prompt": [*earlier, {"role": "user", "content": row["prompt"]}],
                "completion": [{"role": "assistant", "content": row["chosen"] * 2}],
            }
            for row in PAIRS
        ]
    if config.reward.functions:
        config.reward.functions = ("reward.py:even",)
        Path("reward.py").write_text(REWARD)
    export(source, source.load(), "base")
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config.model.name, config.data.train, config.data.validation = "base", "data.jsonl", "data.jsonl"
    config.train.update(steps=2, epochs=None, keep_checkpoints=1)
    expected = {"state": magnitudes((result := rlhf_jax.train(config, "run")).state)}
    policy = result.policy and rlhf_jax.Policy.from_pretrained("run/export")
    expected["logprobs"] = policy and policy.eval(["ab"], [[[70, 80]]]).logprobs.tolist()
    shutil.copytree("run", "kept", ignore=shutil.ignore_patterns("report.html", ".lock", "export_*"))
    resumed(3)
    Path("expected.json").write_text(json.dumps(expected | {"metrics": timeless_metrics(Path("run"))}))
    shutil.rmtree("run")
    shutil.rmtree("__pycache__", ignore_errors=True)
    shutil.move("kept", "run")
    record = json.loads(Path("run/config.json").read_text())  # bytecode differs between versions of Python
    record["captured"] = {name: x for name, x in record["captured"].items() if not x.startswith("<code")}
    Path("run/config.json").write_text(json.dumps(record))
    for marker in Path("run").rglob(
        "commit_success.txt"
    ):  # only its presence counts, and it names this folder
        marker.write_text("")


if __name__ == "__main__":
    for name in KINDS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            store(name)
            shutil.make_archive(str(STORED / f"release_{sys.argv[1]}_{name}"), "zip")
