"""Every method sees the images of its prompts."""

import base64
import functools
import io
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pictures import asking, picture
from PIL import Image
from safetensors.numpy import load_file, save_file
from support import assert_close, assert_equal, letters, lines, parts_of, small_config, timeless_metrics

import rlhf_jax
from rlhf_jax import Policy, UserError
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.models.vision import embed_tiles
from rlhf_jax.run.prepare import set_up
from rlhf_jax.tools.memory import Hardware

MODEL = {"model.name": "tiny-random:idefics3", "model.image_size": 16, "model.trained_blocks": None}
WHOLE = {"model.image_size": None, "data.max_prompt_length": None}  # each image is then several tiles
# The prompts differ only in their images, of which they have none, one or two.
IMAGES = [
    [picture(i + j) for j in range(count)]
    for i, count in zip(range(0, 12, 2), (1, 1, 2, 0, 1, 2), strict=True)
]
CHATS = [asking(*images, "?") for images in IMAGES]
ROWS = [
    {
        "prompt": [{"role": "user", "content": "?"}],
        "images": images or None,
        "chosen": "ab",
        "rejected": "1",
        "row": i,
    }
    for i, images in enumerate(IMAGES)
]


def train(workdir, algorithm, hooks=None, **fields):
    config = small_config(algorithm, **MODEL | fields)
    return rlhf_jax.train(config, workdir, train_data=ROWS, validation_data=ROWS[:4], **hooks or {})


@pytest.fixture(scope="module")
def policy():
    return Policy.from_pretrained("tiny-random:idefics3")


def test_a_prompt_has_the_same_log_probs_alone_and_in_a_batch_and_they_depend_on_its_images(policy):
    together = policy.eval(CHATS[:4], [[[5, 6]]] * 4).logprobs
    assert_close(policy.eval(CHATS[2:3], [[[5, 6]]]).logprobs, together[2:3], 1e-6)
    assert np.abs(together[0] - together[1]).max() > 1e-4


def test_best_of_n_gives_each_response_the_images_of_its_prompt(policy):
    def image_count(completions, images, **_):
        return [len(x) for x in images]

    assert policy.best_of_n(CHATS[:4], image_count, 2, max_new_tokens=2).rewards.tolist() == [1, 1, 2, 0]


@pytest.mark.slow
def test_sft_learns_answers_that_only_the_images_tell_apart(tmp_path):
    rows = [{"prompt": "?", "image": picture(i), "completion": answer} for i, answer in enumerate("wxyz")]
    config = small_config("sft", **MODEL, **{"train.steps": 150, "optimizer.learning_rate": 0.01})
    rlhf_jax.train(config, tmp_path, train_data=rows, validation_data=rows)
    exported = Policy.from_pretrained(tmp_path / "export")
    texts = exported.generate(
        [asking(picture(i), "?") for i in range(4)], temperature=0, max_new_tokens=3
    ).texts
    assert texts == [["w"], ["x"], ["y"], ["z"]]
    base, ours = (Pretrained(name).tower_leaves() for name in (MODEL["model.name"], str(tmp_path / "export")))
    assert all(np.array_equal(x.read(), ours[path].read()) for path, x in base.items())


@pytest.mark.parametrize(("algorithm", "tower"), [("dpo", False), ("ppo", False), ("ppo", True)])
def test_the_reference_log_probs_of_a_step_are_those_of_each_row_with_its_images(algorithm, tower, policy):
    settings = {"generation.temperature": 1.0, "model.trained_blocks": 1, "reward.functions": (scores,)}
    settings = settings | {"model.train_vision": tower} if algorithm == "ppo" else {}
    with parts_of(small_config(algorithm, **MODEL | settings | WHOLE), ROWS) as p:
        batch = p.collect().batch.to_host()
    responses = np.where(batch.sequences.response_mask, batch.sequences.response, -1)
    expected = policy.eval(CHATS[:4], responses).logprobs
    for logprobs in batch.ref_logprobs, *([batch.sampler_logprobs] if algorithm == "ppo" else []):
        assert_close(logprobs, expected, 1e-5)


@pytest.mark.slow
def test_a_tower_trains_under_frozen_blocks_while_the_reference_keeps_the_original(tmp_path, policy):
    settings = {"model.train_vision": True, "model.trained_blocks": 0, "optimizer.learning_rate": 0.01}
    result = train(tmp_path, "dpo", **settings | WHOLE)
    exported = Policy.from_pretrained(tmp_path / "export", reference=MODEL["model.name"])
    ours, loaded, original = (x.eval(CHATS[:4], [[[5, 6]]] * 4) for x in (result.policy, exported, policy))
    assert_close(ours.ref_logprobs, original.logprobs, 1e-5)
    assert_close((ours.logprobs, ours.ref_logprobs), (loaded.logprobs, loaded.ref_logprobs), 1e-5)
    base, new = (Pretrained(name).tower_leaves() for name in (MODEL["model.name"], str(tmp_path / "export")))
    assert not any(np.array_equal(x.read(), new[path].read()) for path, x in base.items() if "weight" in path)


def test_train_vision_needs_a_tower_and_images(tmp_path):
    with pytest.raises(UserError, match="train_vision is set, but tiny-random:gpt2 cannot be given images"):
        rlhf_jax.train(small_config("sft", **{"model.name": "tiny-random:gpt2", "model.train_vision": True}))
    with pytest.raises(UserError, match="A vision tower has no gate"):
        train(
            tmp_path,
            "sft",
            **{"model.train_vision": True, "model.lora_rank": 2, "model.lora_targets": ("gate",)},
        )
    config, rows = small_config("sft", **MODEL, **{"model.train_vision": True}), [ROWS[3]] * 4
    with pytest.raises(UserError, match="the training data has no images"):
        rlhf_jax.train(config, tmp_path, train_data=rows, validation_data=ROWS[:4])


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    calls = []

    def reward(completions, images, row):
        calls.extend(zip(row, images, strict=True))
        return letters([x[0]["content"] for x in completions])

    return train(tmp_path_factory.mktemp("grpo"), "grpo", {"rewards": reward}), calls


def test_rewards_get_each_rows_images_and_nothing_compiles_after_the_first_step(grpo):
    result, calls = grpo
    assert {row for row, _ in calls} == set(range(len(ROWS)))
    assert all([x.tobytes() for x in images] == [x.tobytes() for x in IMAGES[row]] for row, images in calls)
    assert not any(x["time/compile"] for x in lines(result.workdir / "metrics.jsonl")[1:])


def test_the_report_shows_the_images(grpo):
    page = (grpo[0].workdir / "report.html").read_text()
    files = [io.BytesIO(base64.b64decode(x)) for x in re.findall(r'"data:image/jpeg;base64,(.*?)"', page)]
    shown = np.array([np.asarray(Image.open(file), int) for file in files])
    for image in (image for images in IMAGES[:4] for image in images):
        assert np.abs(shown - np.asarray(image)).mean((1, 2, 3)).min() < 12


def scores(completions):
    return letters([x[0]["content"] for x in completions])


@pytest.mark.slow
@pytest.mark.parametrize("tower", [False, True])
def test_four_devices_and_a_sampler_of_its_own_train_as_one_device_does(tower, tmp_path):
    settings = {"rollout.lag": 1, "train.microbatch_size": 2, "train.rollout_microbatch_size": 2}
    settings |= {"model.train_vision": tower}
    one = train(tmp_path / "one", "grpo", {"rewards": scores}, **settings)
    mesh = {"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 2, "rollout.devices": 2}
    four = train(tmp_path / "four", "grpo", {"rewards": scores}, **settings | mesh)
    rewards, again = ([x["reward"] for x in timeless_metrics(run.workdir)] for run in (one, four))
    assert rewards == again
    assert_close(four.state.trained, one.state.trained, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("tower", [False, True])
def test_lora_on_a_4_bit_base_resumes_exactly(tower, tmp_path):
    settings = {
        "model.name": "tiny-random:idefics3,hidden_size=64",
        "model.quantize": "nf4",
        "model.lora_rank": 2,
    }
    settings |= {"optimizer.schedule": "constant", "model.train_vision": tower}
    unbroken = train(tmp_path / "unbroken", "kto", **settings)
    train(tmp_path / "resumed", "kto", **settings, **{"train.steps": 1})
    assert_equal(train(tmp_path / "resumed", "kto", **settings).state, unbroken.state)
    adapter = Policy.from_pretrained(tmp_path / "unbroken" / "export_adapter")
    ours, loaded = (x.eval(CHATS[:2], [[[5, 6]]] * 2).logprobs for x in (unbroken.policy, adapter))
    assert_close(loaded, ours, 1e-5)


def test_check_shows_a_rows_images(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    config = small_config("sft", **MODEL, **{"log.quiet": False})
    rlhf_jax.check(config, train_data=ROWS[3:], validation_data=ROWS[:4])
    shown = capsys.readouterr().out
    assert "(4 x <image>)" in shown and "image (20 x 12, " in shown
    assert shown.count("\u2580") == 20 * 12 // 2


def test_methods_that_cannot_use_images_refuse_them(tmp_path):
    def tool() -> int:
        """Returns a number."""
        return 1

    with pytest.raises(UserError, match=r"ORPO .* takes no images"):
        train(tmp_path / "orpo", "orpo")
    with pytest.raises(UserError, match="an episode can hold only text"):
        train(tmp_path / "tools", "grpo", {"tools": [tool]}, **{"model.chat_template": "tools"})
    classifier = rlhf_jax.ClassifierReward("tiny-random:gpt2")
    with pytest.raises(UserError, match="the classifier tiny-random:gpt2 reads only text"):
        train(tmp_path / "classifier", "grpo", {"rewards": classifier})
    model, _ = rlhf_jax.functional.load(MODEL["model.name"])
    with pytest.raises(UserError, match="this function can be given only text"):
        rlhf_jax.functional.encode(model, CHATS)


@pytest.mark.slow
def test_a_run_is_refused_with_another_tower_beside_it_or_in_its_place(tmp_path):
    source = Pretrained(MODEL["model.name"])
    export(source, source.load(), base := tmp_path / "base")
    fields = {"model.name": str(base), "train.steps": 1, "evaluation.before": False}
    train(tmp_path / "run", "sft", **fields)
    tensors = load_file(base / "model.safetensors")
    tensors["model.vision_model.post_layernorm.bias"] += 1
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(UserError, match="the vision tower differ"):
        train(tmp_path / "run", "sft", **fields | {"train.steps": 2})
    with pytest.raises(UserError, match="other vision weights"):
        train(tmp_path / "other", "dpo", **{"reference.name": str(base)})


def test_a_reference_that_normalises_its_images_differently_is_refused(tmp_path):
    source = Pretrained(MODEL["model.name"])
    export(source, source.load(), tmp_path)
    settings = source.vision.settings | {"image_mean": [0.1, 0.2, 0.3]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="normalisation"):
        Policy.from_pretrained(source.name, reference=tmp_path).eval(CHATS[:1], [[[5]]])


def test_a_wider_reference_reads_the_images_with_its_own_tower():
    wider = "tiny-random:idefics3,hidden_size=64"
    beside = Policy.from_pretrained(MODEL["model.name"], reference=wider).eval(CHATS[:4], [[[5, 6]]] * 4)
    alone = Policy.from_pretrained(wider).eval(CHATS[:4], [[[5, 6]]] * 4)
    assert_close(beside.ref_logprobs, alone.logprobs, 1e-5)


def test_casting_a_tower_to_16_bits_changes_no_embedding():
    source = Pretrained(MODEL["model.name"], with_tower=True)
    tower, params = source.held_tower, source.load()["vision"]
    encoder = Transformer(tower.encoder, jnp.bfloat16)
    embed = jax.jit(functools.partial(embed_tiles, tower, encoder))
    tiles = tower.patches(source.vision.tiles(picture(0)))
    assert_equal(embed(params, tiles), embed(encoder.cast(params), tiles))


@pytest.mark.slow
def test_the_plan_counts_a_tower_once_whether_it_trains_or_not():
    def memory(trains):
        config = small_config("sft", **MODEL, **{"model.train_vision": trains, "model.lora_rank": 2})
        return set_up(config, {"train": ROWS}, "inspect", Hardware(1e12)).memory

    frozen, trained = memory(False), memory(True)
    assert frozen.roles["vision tower"] and not trained.roles["vision tower"]
    assert trained.roles["frozen base and reference"] == sum(
        frozen.roles[name] for name in ("frozen base and reference", "vision tower")
    )
    assert trained.update(1).total > frozen.update(1).total
