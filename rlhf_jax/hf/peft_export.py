"""Writes trained LoRA weights as adapter files that PEFT loads."""

from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.errors import UserError
from rlhf_jax.hf import prequantized, storage, weights
from rlhf_jax.hf.export import (
    Provenance,
    export_use,
    generation_config,
    processor_files,
    write_card,
    write_side_file,
)
from rlhf_jax.hf.family import Config, labels
from rlhf_jax.hf.peft_import import BASE_QUANTIZATION, CONFIG, LOCAL_BASE, PREFIX, WEIGHTS
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Files, Lazy
from rlhf_jax.models.architecture import Architecture, Params

_TASKS = {"lm": "CAUSAL_LM", "classifier": "SEQ_CLS", "qa": "QUESTION_ANS"}


def export_peft(
    pretrained: Pretrained,
    trained: Params,
    folder: str | Path,
    *,
    lora_scale: float,
    arch: Architecture | None = None,
    files: dict[str, Config] | None = None,
    provenance: Provenance | None = None,
    quantized: str | None = None,
) -> list[str]:
    """Writes the weights `trained` (LoRA factors and an optional head), and returns notices for the user.

    `arch`, `files` and `provenance` are as in `export`. `quantized` is the format that the base model had in
    training. With several processes, all of them must call this.
    """
    arch, family = arch or pretrained.arch, pretrained.family
    leaves = {path: storage.to_host(leaf) for path, leaf in flatten_dict(trained, sep="/").items()}
    _check(pretrained, leaves)
    use = export_use(pretrained, arch)
    config = {**pretrained.config, **labels({}, arch.head.outputs if arch.head else 1)}
    table = weights.table(family, use, family.architecture(config, use))

    tensors, ranks = {}, {}
    full_modules = set()  # the modules that are saved in full instead of as LoRA factors
    parameters = []  # the experts' tensors, which PEFT adapts as bare parameters and not as modules
    transposed = False
    text_model = ""  # the text model's name within Transformers' multimodal model
    if pretrained.is_wrapped and not (use == "lm" and family.unwrapped_lm):
        text_model = "text_model." if config["model_type"] == "llama" else "language_model."
    table = {name.replace(family.prefix, family.prefix + text_model, 1): x for name, x in table.items()}
    if (vision := pretrained.vision) and "vision" in trained:
        table |= {vision.full_name(name): x for name, x in vision.table().items()}
    for name, tensor in table.items():
        module = name.removeprefix(family.prefix if use == "trunk" else "").rsplit(".", 1)[0]
        if tensor.leaves.keys() <= leaves.keys():
            tensors[name] = tensor.stack([leaves.pop(path) for path in tensor.leaves])
            full_modules.add(module)
        elif (factors := _factors(tensor, leaves)) and tensor.stacked:
            parameters.append(parameter := f"{module}.{name.rsplit('.', 1)[1]}")
            (a, b), ranks[parameter] = factors, factors[0].shape[1]
            # PEFT wraps the experts' module once for each parameter, and the first wrapper is the inner one.
            wrapper = f"{module}.base_layer" if name.endswith("gate_up_proj") else module
            tensors[f"{wrapper}.lora_A.weight"] = a.reshape(-1, a.shape[2])
            tensors[f"{wrapper}.lora_B.weight"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        elif factors:
            tensors[f"{module}.lora_A.weight"], tensors[f"{module}.lora_B.weight"] = factors
            ranks[module], transposed = len(factors[0]), tensor.transposed

    rank, base = min(ranks.values()), pretrained.files
    wider = {module: r for module, r in ranks.items() if r != rank}
    # If `task_type` is set, PEFT expects the adapter to contain that task's head. So set it only for a
    # language model, or if a head is saved.
    task = _TASKS[use] if use == "lm" or full_modules else None
    if use == "lm" and arch.encoder:
        task = "SEQ_2_SEQ_LM"
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": _base_name(base, provenance),
        "revision": base.revision,
        "target_modules": [module for module in ranks if module not in parameters],
        **({"target_parameters": parameters} if parameters else {}),
        "modules_to_save": sorted(full_modules) or None,
        "r": rank,
        "lora_alpha": lora_scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: lora_scale * r for module, r in wider.items()},
        "fan_in_fan_out": transposed,
        "inference_mode": True,
    }
    side = {path: Lazy.of(leaf) for path, leaf in leaves.items() if path.startswith("head/")}
    with storage.replacing(folder) as writer:
        processor = processor_files(pretrained) if pretrained.image_size else {}
        for name, content in {CONFIG: settings, **processor, **(files or {})}.items():
            writer.json(name, content)
        if provenance and use == "lm":
            writer.json("generation_config.json", generation_config(pretrained, provenance))
        writer.tensors(WEIGHTS, {PREFIX + name: Lazy.of(array) for name, array in tensors.items()})
        notices = write_side_file(writer, side, arch)
        if quantized and not (pretrained.quantization or pretrained.merged_format):
            writer.json(BASE_QUANTIZATION, quantization := prequantized.settings_of(quantized))
            arguments = ", ".join(f"{name}={value!r}" for name, value in quantization.items())
            notices.append(
                f"In PEFT, load its base model with BitsAndBytesConfig({arguments}), as in training."
            )
        return write_card(writer, pretrained, provenance, use, notices, adapter=True)


def _base_name(base: Files, run: Provenance | None) -> str:
    """Returns the adapter's `base_model_name_or_path`.

    When a training run is exported, a local path is kept private: the base model's hash replaces it.
    """
    if not base.folder:
        return base.name
    return LOCAL_BASE + run.base_fingerprint if run else str(base.folder.resolve())


def _factors(tensor: weights.Tensor, leaves: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the LoRA factors A and B of `tensor`, or None if it has none.

    If `tensor` fuses several matrices, their A factors are concatenated and B is block-diagonal.
    """
    modules = [path.removesuffix("weight") for path in tensor.leaves]
    a = [leaves[module + "lora_a"] for module in modules if module + "lora_a" in leaves]
    if not a:
        return None
    rank, start, blocks = sum(x.shape[-2] for x in a), 0, []
    for module, leaf in zip(modules, tensor.leaves.values(), strict=True):
        blocks.append(np.zeros((*leaf.shape[:-1], rank), np.float32))
        if (b := leaves.get(module + "lora_b")) is not None:
            blocks[-1][..., start : start + b.shape[-1]] = b
            start += b.shape[-1]
    return np.concatenate(a, -2), tensor.stack(blocks)


def _check(pretrained: Pretrained, leaves: dict[str, np.ndarray]) -> None:
    factors = [path for path in leaves if path.endswith(("lora_a", "lora_b"))]
    others = [path for path in leaves if path not in factors and not path.startswith("head/")]
    obstacles = {
        "the overlay holds no LoRA factors": not factors,
        f"the overlay also holds {weights.some(others)}": others,
        f"{pretrained.name} is an adapter itself": pretrained.adapter,
        "tokens were added to the base": pretrained.new_ids,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise UserError(f"PEFT files cannot be written, as {obstacle}. Export the merged model instead.")
