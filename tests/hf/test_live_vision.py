"""Models that read images, against Transformers and its processors."""

import jax
import numpy as np
import optax
import pytest
from pictures import asking, picture
from support import assert_close

import rlhf_jax
from rlhf_jax import Policy
from rlhf_jax.hf import tiny
from rlhf_jax.parallel import sharding

pytestmark = pytest.mark.hub
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 6
CHATS = [
    asking("What is two and two?"),
    asking(picture(0, (300, 100)), "What colours are these?"),
    asking("Compare ", picture(1, (40, 90)), " with ", picture(2, (200, 64)), "."),
]


def their_inputs(processor, chat, reply=""):
    images = [part["image"] for x in chat for part in x["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(chat, add_generation_prompt=True) + reply
    inputs = processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")
    return {name: x for name, x in inputs.items() if images or name != "token_type_ids"}


def their_outputs(model, processor, chat):
    """The greedy tokens and their log-probs."""
    import torch

    inputs = their_inputs(processor, chat)
    with torch.no_grad():
        options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True}
        output = model.generate(**inputs, **options, output_logits=True)
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(-1)[range(len(tokens)), tokens].numpy()


def assert_same_outputs(policy, model, processor, chats, tolerance):
    """Checks sampling, and then a forward pass in which two responses share each prompt."""
    ours = policy.generate(chats, temperature=0, max_new_tokens=NEW_TOKENS)
    again = policy.eval(chats, ours.tokens.repeat(2, 1)).logprobs
    for i, chat in enumerate(chats):
        tokens, logprobs = their_outputs(model, processor, chat)
        assert ours.tokens[i][ours.mask[i]].tolist() == tokens
        for ours_logprobs in ours.logprobs[i, 0], *again[i]:
            np.testing.assert_allclose(ours_logprobs[: len(tokens)], logprobs, atol=tolerance)


def load(name):
    import torch
    import transformers

    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model.eval(), transformers.AutoProcessor.from_pretrained(name)


def trained(name, workdir, chats=CHATS[:2], **fields):
    """Takes one step of SFT on all of `chats`."""
    rows = [{"prompt": chat, "completion": "Purple."} for chat in chats]
    settings = {"train.steps": 1, "train.batch_size": len(rows), "mesh.data": 1, "model.name": str(name)}
    settings |= {"evaluation.before": False, "log.quiet": True}
    if "optimizer.custom" not in fields:
        settings |= {"optimizer.learning_rate": 0.03, "model.lora_rank": 2}
    config = rlhf_jax.load_config(algorithm="sft", **settings | fields)
    return rlhf_jax.train(config, workdir, train_data=rows, validation_data=rows[1:])


@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_the_published_smolvlm_and_its_exports_match_transformers(tmp_path):
    import peft

    result = trained(SMOLVLM, tmp_path, **{"model.image_size": 512, "model.trained_blocks": 2})
    exported, processor = load(tmp_path / "export")
    assert processor.image_processor.size["longest_edge"] == 512
    assert_same_outputs(result.policy, exported, processor, CHATS, 1e-3)

    base, _ = load(SMOLVLM)
    untrained = their_outputs(base, processor, CHATS[0])[1]
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "export_adapter")
    expected = their_outputs(exported, processor, CHATS[0])[1]
    assert_close(their_outputs(adapted, processor, CHATS[0])[1], expected, 1e-3)
    assert abs(untrained[0] - expected[0]) > 5e-3


def test_the_published_smolvlm_gets_the_tokens_and_tiles_of_its_processor():
    import transformers

    from rlhf_jax.data.images import images_of
    from rlhf_jax.data.tokens import read_queries
    from rlhf_jax.hf.pretrained import Pretrained

    source, processor = Pretrained(SMOLVLM), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    for chat, query in zip(CHATS, read_queries(source, CHATS), strict=True):
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True
        )
        assert query.ids == list(inputs["input_ids"][0])
        if tiles := [source.vision.tiles(image.open()) for image in images_of(query.chat)]:
            np.testing.assert_array_equal(np.concatenate(tiles), inputs["pixel_values"][0])


def random_checkpoint(kind, folder):
    import torch
    import transformers

    tokenizer = tiny.tokenizer(size=257)
    tower = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 32, "patch_size": 4}
    if kind == "gemma3":
        names = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        }
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer, eos_token="<eos>", extra_special_tokens=names
        )
        template = tiny.tokenizer(images=True).chat_template.replace("<image>", "<start_of_image>")
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(images, tokenizer, template, image_seq_length=16)
        # The sliding window is shorter than an image.
        text, more = (
            tiny.config(f"tiny-random:gemma3_text,vocab_size={len(tokenizer)}"),
            {"mm_tokens_per_image": 16},
        )
        more["image_token_index"] = tokenizer.image_token_id
    else:
        tokenizer = tiny.tokenizer(images=True)
        template = tokenizer.chat_template
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, 4, template)
        text, more = (
            tiny.config("tiny-random:llama"),
            {"scale_factor": 4, "image_token_id": 257, "pad_token_id": 256},
        )
    processor.tokenizer.chat_template = template
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **more)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = 256
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("kind", ["gemma3", "idefics3"])
def test_a_random_model_and_its_exports_and_adapters_match_transformers(kind, tmp_path):
    import peft

    model, processor = random_checkpoint(kind, base := tmp_path / "base")
    with jax.set_mesh(sharding.make_mesh(data=1, fsdp=2, tensor=2)):
        assert_same_outputs(Policy.from_pretrained(base), model, processor, CHATS, 1e-4)

    policy = trained(base, tmp_path / "run", **{"model.train_vision": True}).policy
    assert_same_outputs(policy, *load(tmp_path / "run" / "export"), CHATS, 1e-4)
    ours = peft.PeftModel.from_pretrained(load(base)[0], tmp_path / "run" / "export_adapter")
    assert any(x.any() for name, x in ours.named_parameters() if "vision" in name and "lora_B" in name)
    assert_same_outputs(policy, ours, processor, CHATS, 1e-4)

    # These targets also adapt the tower's attention.
    lora = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    (adapted := peft.get_peft_model(load(base)[0], lora)).save_pretrained(tmp_path / "adapter")
    assert any("vision" in name for name, _ in adapted.named_parameters() if "lora_A" in name)
    assert_same_outputs(Policy.from_pretrained(tmp_path / "adapter"), adapted, processor, CHATS, 1e-4)


@pytest.mark.parametrize(("kind", "fsdp", "tensor"), [("gemma3", 1, 1), ("idefics3", 2, 2)])
def test_a_tower_that_trains_gets_the_gradients_of_transformers(kind, fsdp, tensor, tmp_path):
    model, processor = random_checkpoint(kind, base := tmp_path / "base")
    chats, reply = [*CHATS, asking(picture(3), "And this?")], "Purple.<eos>"
    length = len(processor.tokenizer.encode(reply, add_special_tokens=False))
    for chat in chats:
        inputs = their_inputs(processor, chat, reply)
        logprobs = model(**inputs).logits[0, -length - 1 : -1].log_softmax(-1)
        (-logprobs[range(length), inputs["input_ids"][0, -length:]].mean() / len(chats)).backward()

    fields = {"model.train_vision": True, "optimizer.custom": optax.sgd(1.0), "train.microbatch_size": 2}
    trained(base, tmp_path / "run", chats, **fields, **{"mesh.fsdp": fsdp, "mesh.tensor": tensor})
    after = load(tmp_path / "run" / "export")[0].state_dict()
    for name, before in model.named_parameters():
        expected = np.zeros(before.shape) if before.grad is None else before.grad.numpy()
        np.testing.assert_allclose(before.detach() - after[name], expected, atol=2e-5, err_msg=name)
        if "patch_embedding" in name:
            assert abs(expected).max() > 1e-3
