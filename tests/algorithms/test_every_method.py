"""Every method on a causal and a seq2seq model, on a mesh, and across a resume; and the sentiment recipes."""

import json
import re
import runpy
import shutil

import numpy as np
import pytest
from public_surface import recipes
from support import ROOT, assert_close, assert_equal, lines, parts, timeless_metrics, train

from rlhf_jax import Policy, load_config
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config.checks import check
from rlhf_jax.config.fields import SHIPPED
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.evaluation.perplexity import of_references
from rlhf_jax.evaluation.samples import distinct
from rlhf_jax.main import main
from rlhf_jax.rl.offline import Validator
from rlhf_jax.tasks import TASKS, sentiment

# Whatever a method carries from step to step has to move before the break and after it.
SETTINGS = {
    "nlpo": {"nlpo": {"top_mask": 20, "refresh_every": 2}},
    "rloo": {"kl": {"controller": "fixed_gain", "target": 1e-6}},
    "grpo": {"rollout.dynamic_batches": 2},
    "ilql": {"ilql.sync_every": 2},
}
MODELS = {
    "causal": {"name": "tiny-random:gpt2"},
    "seq2seq": {"name": "tiny-random:t5", "lora_rank": 2},
    "recurrent": {"name": "tiny-random:qwen3_5_text", "lora_rank": 2, "trained_blocks": None},
    "experts": {"name": "tiny-random:qwen3_moe", "trained_blocks": 1},
}
# The reader is an encoder, which test_rewriting_runs.py resumes and shards.
RUNS = [(name, "causal") for name in ALGORITHMS if name not in ("reader", "grpo", "kto")]
RUNS += [(name, "seq2seq") for name in ("reward_model", "ilql", "ppo", "nlpo")]
RUNS += [("grpo", "recurrent"), ("kto", "experts")]


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "model"), RUNS)
def test_a_run_on_four_devices_resumes_exactly(tmp_path, algorithm, model):
    settings = SETTINGS.get(algorithm, {}) | {
        "algorithm": algorithm,
        "model": MODELS[model],
        "mesh": {"data": 2, "fsdp": 2},
        "train": {"steps": 5, "checkpoint_every": 3},
    }
    unbroken = train(tmp_path / "unbroken", **settings)
    shutil.copytree(unbroken.workdir, tmp_path / "resumed", ignore=shutil.ignore_patterns("5", "export*"))
    steps = []
    resumed = train(tmp_path / "resumed", {"on_step": lambda row, _: steps.append(row["step"])}, **settings)
    assert steps == [4, 5]
    assert_equal(resumed.state, unbroken.state)
    metrics = timeless_metrics(resumed.workdir)
    assert metrics == timeless_metrics(unbroken.workdir) and all(row["update_norm"] > 0 for row in metrics)
    assert resumed.summary == unbroken.summary and resumed.summary["after"] != resumed.summary["before"]
    if algorithm in ("sft", "reward_model", "dpo", "kto"):
        assert resumed.summary["change"]["loss"] < 0
    assert all(
        1 <= row["router_load"] <= 2 if model == "experts" else "router_load" not in row for row in metrics
    )
    if resumed.policy:
        policies = resumed.policy, Policy.from_pretrained(resumed.workdir / "export")
        assert_close(
            *(policy.eval(["ab"], [[[70, 80]]], temperature=1.0).logprobs for policy in policies), 1e-5
        )


RECIPES = [*(f"{name}_sentiment" for name in ("ppo", "nlpo", "coati", "ilql")), "nlpo_tldr"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RECIPES, "ilql_randomwalks"])
def test_tiny_recipes(one_device, tmp_path, name):
    flags = [f"--config=configs/{name}.py:tiny", f"--workdir={tmp_path}"]
    assert main([*flags, "--mode=check"]) == main(flags) == 0
    after = json.loads((tmp_path / "summary.json").read_text())["after"]
    assert len(lines(tmp_path / "metrics.jsonl")) == 10
    assert ("sentiment" in name) == (after.get("perplexity", 0) > 1) == (0 < after.get("distinct_2", 0) <= 1)


def test_every_variant_of_every_recipe_is_consistent():
    names = list(recipes())
    assert sum(name.endswith(("full", "pythia_1b", "gemma")) for name in names) == 21
    for name in names:
        # Some leave the models of earlier stages to the user.
        config = load_config(SHIPPED / name)
        config.model.name = config.model.name or "given"
        if "reader" in config.reward.functions:
            config.reader.name = config.reader.name or "given"
        check(config)
        is_stage = name in ("bench_ppo.py:reward", "grpo_tools.py:start")
        assert is_stage or name.removeprefix("bench_").startswith(
            re.sub("_model|ation", "", config.algorithm)
        )


def test_a_review_is_cut_between_words():
    row = {"text": "One two<br /><br />three four five six seven"}
    for limit, prompt in ((1, "One"), (7, "One two"), (12, "One two"), (99, "One two three")):
        cut, _ = sentiment.opening(row, len, limit)
        assert (cut["prompt"], cut["prompt"] + cut["completion"]) == (
            prompt,
            "One two three four five six seven",
        )
    assert sentiment.first_half(row, len, 1)[0]["prompt"] == "One two three"


def test_distinct_n_grams_are_counted_over_all_responses():
    tokens = np.array([[[1, 2, 1, 2]], [[1, 2, 3, -1]]])
    assert [distinct(tokens, n).value for n in (1, 2, 3)] == pytest.approx([3 / 7, 3 / 5, 1])


def test_a_chats_reference_is_measured_on_the_tokens_that_sft_trains(monkeypatch):
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}]}]
    monkeypatch.setattr(Validator, "_measure_rows", lambda self, frozen, trained, rows, step: rows.sequences)
    with parts(rows, algorithm="sft") as p:
        batch = p.data.batch([0])
        encoder = Encoder(p.networks.source, "demonstrations", TASKS["prompts"].prepare)
        seen = of_references(p.rollouts.passes, {}, p.data.response_width, encoder).measure({}, {}, batch, 0)
    assert seen.response.tolist() == batch.sequences.response.tolist() and seen.response_mask.all()


@pytest.mark.slow
def test_the_perplexity_is_that_of_the_references(tmp_path):
    rows = [{"prompt": "ab", "completion": "cdefghijk"}, {"prompt": "c", "completion": "d"}, {"prompt": "e"}]
    result = train(tmp_path, {"validation_data": rows}, **{"evaluation.perplexity": True})
    ids = [[result.policy.tokenizer.encode(text)] for text in ("cdefgh", "d<eos>")]
    seen = result.policy.eval(["ab", "c"], ids, temperature=1.0)
    for when, logprobs in (("before", seen.ref_logprobs), ("after", seen.logprobs)):
        assert result.summary[when]["perplexity"] == pytest.approx(np.exp(-logprobs.sum() / 8), rel=1e-4)


@pytest.mark.slow
def test_the_comparison_runs_every_method(one_device, tmp_path, capsys):
    script = runpy.run_path(ROOT / "experiments" / "compare_methods.py")
    reviews = tmp_path / "reviews.txt"
    reviews.write_text("".join(f"Film {i} was long, and I liked {i % 3} parts of it.\n" for i in range(20)))
    flags = ["--variant=tiny", "--points=1", f"--workdir={tmp_path}", "--data", str(reviews), str(reviews)]
    assert script["main"](flags) == 0
    shown = capsys.readouterr().out
    assert all(f"| {title}, " in shown[shown.index("| Runs") :] for title, *_ in script["METHODS"].values())
    assert (tmp_path / "reward_against_kl.png").stat().st_size > 1000
