"""An export stops where it was taught to, reports its own figures, and holds nothing private."""

import functools
import json
import shutil

import numpy as np
import pytest
from model_cases import noise_like
from support import PAIRS, PROMPTS, lines, small_config

import rlhf_jax
from rlhf_jax import Policy, UserError, functional
from rlhf_jax.main import main

EOS, END_OF_TURN, TEACHERS_END = 256, 258, 259
TEMPLATE = "{% for m in messages %}{{ m.content }}<reserved_258>\n{% endfor %}"
REPLY = " yes"


def read_json(path):
    return json.loads(path.read_text())


def amend(path, **entries):
    path.write_text(json.dumps(read_json(path) | entries))


def always_says(token, folder, template=None):
    """A model whose last hidden state is the same everywhere, and points at the embedding of `token`."""
    model, params = functional.load("tiny-random:gpt2")
    row = np.asarray(params["embed"]["tokens"]["weight"])[token]
    model.tokenizer.chat_template = template
    functional.save(
        model, params | {"final_norm": {"weight": 0 * row, "bias": 100 * row / (row @ row)}}, folder
    )
    return folder


def length_of_reply(folder, **settings):
    return Policy.from_pretrained(folder).generate(["ab"], max_new_tokens=6, **settings).mask.sum()


@pytest.mark.slow
def test_a_base_model_stops_at_the_end_of_turn_of_its_template(tmp_path):
    always_says(END_OF_TURN, tmp_path, TEMPLATE)
    assert read_json(tmp_path / "generation_config.json")["eos_token_id"] == [EOS, END_OF_TURN]
    (tmp_path / "generation_config.json").unlink()
    assert length_of_reply(tmp_path) == 1


@pytest.mark.parametrize(
    ("ending", "more"),
    [
        ("\n<reserved_258>\n<reserved_259>", [258]),
        ("<reserved_258>{{ eos_token }}", []),
        ("### End", []),
        ("{{ raise_exception('no') }}", []),
    ],
)
def test_only_a_token_that_ends_the_turn_in_place_of_eos_is_added(ending, more):
    model, _ = functional.load("tiny-random:gpt2")
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}"
    assert functional.sampling(model).stop_tokens == (EOS, *more)
    assert functional.sampling(model, learned_stops=False).stop_tokens == (EOS,)


def judge(completions, rubric, api_key):
    return [float(len(text)) for text in completions]


@pytest.fixture(scope="module")
def distilled(tmp_path_factory):
    """A LoRA run of a local student, with something private wherever a user can put it."""
    root = tmp_path_factory.mktemp("PRIVATE")
    student, teacher = (always_says(TEACHERS_END, root / f"PRIVATE-{x}") for x in ("student", "teacher"))
    amend(teacher / "generation_config.json", eos_token_id=TEACHERS_END)
    amend(student / "config.json", _name_or_path=str(student), trained_from=str(teacher))
    amend(student / "tokenizer_config.json", added_tokens_path="PRIVATE/added.json", api_key="sk-PRIVATE")
    (root / "PRIVATE.jinja").write_text("{{ messages[0].content }}")
    (root / "PRIVATE.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS))
    config = small_config(
        "distillation",
        model={"name": "PRIVATE-student", "lora_rank": 2, "chat_template": str(root / "PRIVATE.jinja")},
        teacher={"name": f"../{root.name}/PRIVATE-teacher"},
        data={"train": "PRIVATE.jsonl", "validation": str(root / "PRIVATE.jsonl")},
        generation={"stop_tokens": ()},
        train={"steps": 1},
        evaluation={"before": False},
        user={"customer": "PRIVATE", "price": 0.987654},
    )
    reward = functools.partial(judge, rubric="PRIVATE", api_key="sk-PRIVATE")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        return rlhf_jax.train(config, root / "run", rewards=reward)


@pytest.mark.slow
def test_a_student_stops_where_its_teacher_does(distilled):
    assert distilled.summary["after"]["length"] == 1
    for folder in (distilled.workdir / "export", distilled.workdir / "export_adapter"):
        written = read_json(folder / "generation_config.json")
        assert written["eos_token_id"] == [EOS, TEACHERS_END] and "max_new_tokens" not in written
    assert length_of_reply(distilled.workdir / "export_adapter") == 1


@pytest.mark.slow
def test_an_export_holds_nothing_private(distilled):
    files = list(distilled.workdir.glob("export*/*"))
    assert {"README.md", "adapter_config.json", "tokenizer_config.json"} <= {x.name for x in files}
    for word in (b"PRIVATE", b"0.987654", b"customer", b"rubric"):
        assert not [x for x in files if word in x.read_bytes()], word
    card = (distilled.workdir / "export/README.md").read_text()
    assert '"reward.functions": ["judge"]' in card and '"model.lora_rank": 2' in card


@pytest.mark.slow
def test_an_adapter_outside_its_workdir_says_how_to_name_its_local_base(distilled, tmp_path):
    moved = shutil.copytree(distilled.workdir / "export_adapter", tmp_path / "adapter")
    with pytest.raises(UserError, match=r"base_model_name_or_path in its adapter_config\.json"):
        functional.load(moved)
    base = distilled.workdir.parent / "PRIVATE-student"
    amend(moved / "adapter_config.json", base_model_name_or_path=str(base))
    functional.load(moved)


def loss_in_card(folder):
    """The figure in the last column, or None."""
    rows = [x for x in (folder / "README.md").read_text().splitlines() if x.startswith("| loss |")]
    return float(rows[0].split("|")[-2].split()[0]) if rows else None


def loss_of_weights(folder):
    model, params = functional.load(folder)
    prompts, reply = [row["prompt"] for row in PAIRS], [*model.tokenizer.encode(REPLY), EOS]
    sequences = functional.encode(model, prompts, [[reply]] * len(prompts))
    return -float(functional.logprobs(model, params, sequences).mean())


@pytest.mark.slow
def test_a_card_has_the_figures_of_the_weights_beside_it(tmp_path):
    model, params = functional.load("tiny-random:gpt2")
    functional.save(model, noise_like(params, 1.0), tmp_path / "base")  # large, so that rounding shows
    data, run = tmp_path / "rows.jsonl", tmp_path / "run"
    data.write_text("".join(json.dumps({"prompt": x["prompt"], "completion": REPLY}) + "\n" for x in PAIRS))
    config = small_config(
        "sft",
        model={"name": str(tmp_path / "base"), "lora_rank": 2},
        data={"train": str(data), "validation": str(data)},
        optimizer={"learning_rate": 1e-2},
        evaluation={"generate": False},
        export={"dtype": "bfloat16"},
    )
    unrounded, rounded = rlhf_jax.train(config, run).summary["after"]["loss"], loss_of_weights(run / "export")
    assert abs(rounded - unrounded) > 0.003
    assert loss_in_card(run / "export") == pytest.approx(rounded, abs=6e-4)
    assert loss_in_card(run / "export_adapter") == pytest.approx(unrounded, abs=6e-4)

    def exported_again(dtype):
        for folder in run.glob("export*"):
            shutil.rmtree(folder)
        assert main([f"--workdir={run}", "--mode=export", f"--config.export.dtype={dtype}"]) == 0
        return run / "export"

    assert loss_in_card(exported_again("float32")) == pytest.approx(unrounded, abs=6e-4)
    assert loss_in_card(exported_again("bfloat16")) == pytest.approx(rounded, abs=6e-4)
    data.write_text(json.dumps(lines(data)[0]))
    assert loss_in_card(exported_again("bfloat16")) is None
