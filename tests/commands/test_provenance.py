"""What an export says about its run: the generation settings and the model card."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from support import STOPS, letters, lines, small_config, train

import rlhf_jax
from rlhf_jax import Policy, UserError
from rlhf_jax.config.sections import settings_for
from rlhf_jax.hf.export import Provenance, export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Files
from rlhf_jax.networks import ModelSettings, Networks
from rlhf_jax.run import modes
from rlhf_jax.run.export import NOT_SHOWN, public_config
from rlhf_jax.sampling.settings import for_transformers, sampling_for

EOS = 256


def read_json(path):
    return json.loads(path.read_text())


def saved(source, folder, config=None, results=None, **settings):
    generation = for_transformers(sampling_for(source, **settings)) if settings else None
    run = Provenance("ppo", 3, "1.0", config or {}, results or {}, generation=generation)
    export(source, source.load(), folder, provenance=run)
    return Pretrained(str(folder))


def parsed(folder):
    """The card's metadata, the text of its table's cells, and its config."""
    card = ModelCard.load(folder / "README.md")
    tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
    cells = [tokens[i + 1].children for i, x in enumerate(tokens) if x.type in ("th_open", "td_open")]
    assert all(x.type == "text" for cell in cells for x in cell)
    (config,) = [json.loads(x.content) for x in tokens if x.type == "fence"]
    return card.data.to_dict(), ["".join(x.content for x in cell) for cell in cells], config


@pytest.fixture(scope="module")
def base():
    return Pretrained("tiny-random:gpt2")


@pytest.mark.slow
def test_of_a_runs_settings_only_its_stops_reach_this_library_or_a_later_run(base, tmp_path):
    export(base, base.load(), tmp_path / "plain")
    first = saved(base, tmp_path / "first", stop_tokens=(7, EOS), top_k=1, stop_strings=("x",))
    assert read_json(tmp_path / "first/generation_config.json")["eos_token_id"] == [EOS, 7]
    reloaded = sampling_for(first)
    assert (reloaded.stop_tokens, reloaded.stop_matcher.strings, reloaded.top_k) == ((EOS, 7), ("x",), 0)
    assert sampling_for(first, learned_stops=False) == sampling_for(base, learned_stops=False)
    networks = [Networks.of_policy(ModelSettings(str(tmp_path / name))) for name in ("plain", "first")]
    assert len({x.fingerprints(x.bases())["model.name"] for x in networks}) == 1

    assert saved(first, tmp_path / "kept").json("generation_config.json") == first.json(
        "generation_config.json"
    )
    second = saved(first, tmp_path / "second", temperature=0.5, learned_stops=False).json(
        "generation_config.json"
    )
    assert (second["eos_token_id"], second["top_k"]) == (EOS, 0) and "stop_strings" not in second


def test_user_text_stays_text(base, tmp_path):
    name = "a|b\n<img src=x> *c* __d__ [e](f) `g` &amp; \\"
    config = {"note": "```\n---\n# é", "generation.stop_strings": ["</s>", "/s", "a/b/c"]}
    saved(base, tmp_path, config, {"Test": {name: "1.000"}})
    assert parsed(tmp_path)[1:] == (["Metric", "Test", name, "1.000"], config)


@pytest.mark.parametrize(
    ("field", "value", "shown"),
    [
        ("data.train", "/home/ann/a b/x.csv", NOT_SHOWN),
        ("data.train", "https://ann@host/d.csv?key=ann", NOT_SHOWN),
        ("data.train", "ann/rows", NOT_SHOWN),
        ("data.train", "hub:org/rows#small:train", "hub:org/rows#small:train"),
        ("reference.name", "ann/model", NOT_SHOWN),
        ("model.chat_template", "C:\\ann\\chat.jinja", NOT_SHOWN),
        ("reward.functions", ["~/ann/r.py:f", "ann.rewards:g", "rouge"], ["f", "g", "rouge"]),
        ("train.loss_terms", {"a": '<f [["/home/ann/t"], {}]>', "b": 0.5}, {"a": "f", "b": 0.5}),
        ("generation.stop_strings", ["</s>", "a/b/c"], ["</s>", "a/b/c"]),
    ],
)
def test_a_card_shows_only_what_is_known_to_be_public(field, value, shown):
    assert public_config({field: value}, settings_for("ppo")) == {field: shown}


def test_the_base_model_is_a_hub_name_or_absent(base, tmp_path, monkeypatch):
    local = saved(base, tmp_path / "local")
    saved(local, tmp_path / "child")
    assert "base_model" not in parsed(tmp_path / "local")[0] | parsed(tmp_path / "child")[0]
    assert str(tmp_path) not in (tmp_path / "child/README.md").read_text()

    def download(self, file):
        return local.files.path(file)

    monkeypatch.setattr(Files, "_download", download)
    monkeypatch.setattr("rlhf_jax.hf.vocabulary.load_tokenizer", lambda files: base.tokenizer)
    saved(saved(Pretrained("org/model@v1"), tmp_path / "sft"), tmp_path / "ppo")
    assert [parsed(tmp_path / name)[0]["base_model"] for name in ("sft", "ppo")] == ["org/model"] * 2


def test_only_our_own_card_is_replaced(base, tmp_path):
    for _ in range(2):
        saved(base, tmp_path)
    (tmp_path / "README.md").write_text("My notes")
    with pytest.raises(UserError, match="is not a saved model"):
        saved(base, tmp_path)


@pytest.mark.slow
def test_every_folder_of_a_run_describes_the_exported_step(tmp_path):
    settings = {"model.lora_rank": 2, "critic.trunk": "separate", "generation.temperature": 0.6}
    result = train(tmp_path, {"rewards": letters}, **settings, evaluation={"every": 1})
    after = result.summary["after"]
    for folder, title in {
        "export": "Policy",
        "export_adapter": "Policy (LoRA",
        "export_critic": "Critic",
    }.items():
        metadata, cells, config = parsed(tmp_path / folder)
        assert f"# {title} " in (tmp_path / folder / "README.md").read_text()
        assert metadata["library_name"] == ("peft" if "adapter" in folder else "transformers")
        assert "ppo" in metadata["tags"] and config["model.lora_rank"] == 2 and "log.quiet" not in config
        assert cells[2] == "Validation, step 3"
        assert cells[cells.index("reward") + 2] == f"{after['reward']:.3f} +/- {after['reward_stderr']:.3f}"
    written = read_json(tmp_path / "export/generation_config.json")
    expected = {"do_sample": True, "temperature": 0.6, "top_k": 0}
    assert written.items() >= (expected | {"eos_token_id": [EOS, *STOPS]}).items()
    assert read_json(tmp_path / "export_adapter/generation_config.json") == written
    assert Pretrained(str(tmp_path / "export_adapter")).stop_tokens == (EOS,)

    card, other = (tmp_path / "export/README.md").read_text(), settings | {"generation.temperature": 2.0}
    modes.export(small_config(**other), tmp_path)
    assert (tmp_path / "export/README.md").read_text() == card
    assert read_json(tmp_path / "export/generation_config.json") == written


@pytest.mark.slow
def test_an_earlier_checkpoint_gets_its_own_results_or_none(tmp_path):
    train(tmp_path, evaluation={"every": 2}, train={"checkpoint_every": 1, "keep_checkpoints": 3})
    logged = lines(tmp_path / "metrics.jsonl")[1]["validation/entropy"]
    for step in (2, 1):
        shutil.rmtree(tmp_path / "checkpoints" / str(step + 1))
        modes.export(small_config(), tmp_path)
        cells = parsed(tmp_path / "export")[1]
        assert cells[cells.index("entropy") + 2].startswith(f"{logged:.3f}") if step == 2 else not cells


def assert_card_without_sampling_settings(folder, title):
    assert f"# {title} " in (folder / "README.md").read_text() and parsed(folder)[1]
    assert "do_sample" not in (Files(str(folder)).json("generation_config.json") or {})


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "title"), [("reward_model", "Reward model"), ("dpo", "Policy")])
def test_offline_runs_have_cards_and_keep_the_bases_settings(shared_run, algorithm, title):
    assert_card_without_sampling_settings(shared_run(algorithm).workdir / "export", title)


@pytest.mark.slow
def test_a_reader_has_a_card(tmp_path):
    small = {"train": {"steps": 1, "epochs": None}, "evaluation": {"before": False}, "mesh": {"data": 1}}
    rlhf_jax.train(rlhf_jax.load_config("configs/reader_coqa.py:tiny", **small), tmp_path)
    assert_card_without_sampling_settings(tmp_path / "export", "Reader")


FILTERED = {"temperature": 1.3, "top_k": 60, "top_p": 0.8, "repetition_penalty": 1.5, "min_new_tokens": 3}
GREEDY = {"temperature": 0, "no_repeat_ngram_size": 1, "stop_tokens": tuple(range(100)), "min_new_tokens": 3}
BEAMS = {"beams": 3, "length_penalty": 0.5, "no_repeat_ngram_size": 2, "stop_strings": ("ab",)}


@pytest.mark.hub
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", FILTERED),
        ("gpt2", GREEDY),
        ("gpt2", BEAMS),
        ("t5", FILTERED),
        ("bart", {"temperature": 0.7, "top_p": 0.95, "min_p": 0.3}),
        ("bart", BEAMS),
    ],
)
def test_transformers_samples_as_the_run_did(tmp_path, family, settings):
    import torch
    import transformers

    source, settings = Pretrained(f"tiny-random:{family}"), settings | {"max_new_tokens": 6}
    theirs = {"no_repeat_ngram_size": 3, "num_beams": 4, "forced_eos_token_id": 5, "min_length": 56}
    export(source, source.load(), tmp_path / "base", config=theirs)
    (tmp_path / "base/generation_config.json").write_text(json.dumps(theirs))
    source = saved(Pretrained(str(tmp_path / "base")), tmp_path / "export", **settings)
    auto = transformers.AutoModelForCausalLM if family == "gpt2" else transformers.AutoModelForSeq2SeqLM
    model, policy = auto.from_pretrained(source.name), Policy.from_pretrained(source.name, **settings)
    model.generation_config.save_pretrained(tmp_path / "again")  # which validates strictly
    ids, ours = torch.tensor([source.encode_prompt("hello")]), policy.generate(["hello"])
    tokens, start = ours.tokens[ours.mask].tolist(), 1 if source.arch.encoder else ids.shape[1]
    options = {"attention_mask": torch.ones_like(ids), "tokenizer": source.tokenizer, "max_new_tokens": 6}
    if not model.generation_config.do_sample:
        assert model.generate(ids, **options)[0, start:].tolist() == tokens
        return
    logprobs = []

    def follow(probs, num_samples):  # records what `generate` would draw from, and draws our token
        at = len(logprobs)
        logprobs.append(probs.log()[0, tokens[at]].item())
        return torch.tensor([[tokens[at]]])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "multinomial", follow)
        model.generate(ids, **options)
    np.testing.assert_allclose(logprobs, ours.logprobs[ours.mask], atol=1e-4)
