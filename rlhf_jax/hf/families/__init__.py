"""The supported families, by the `model_type` in `config.json`."""

from rlhf_jax.hf.families import bart, bert, gemma, gpt2, gpt_neox, llama, modernbert, qwen3_5, qwen3_moe, t5
from rlhf_jax.hf.family import Family

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "distilbert": bert.DISTILBERT,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "modernbert": modernbert.MODERNBERT,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_moe": qwen3_moe.QWEN3_MOE,
    "roberta": bert.ROBERTA,
    "smollm3": llama.SMOLLM3,
    "t5": t5.T5,
}
