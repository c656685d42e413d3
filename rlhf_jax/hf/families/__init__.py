"""The supported families, by the `model_type` in `config.json`."""

from rlhf_jax.hf.families import bert, gpt, llama, seq2seq
from rlhf_jax.hf.family import Family

FAMILIES: dict[str, Family] = {
    "bart": seq2seq.BART,
    "bert": bert.BERT,
    "distilbert": bert.DISTILBERT,
    "gemma2": llama.GEMMA2,
    "gemma3_text": llama.GEMMA3,
    "gpt2": gpt.GPT2,
    "gpt_neox": gpt.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "modernbert": bert.MODERNBERT,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_5_text": llama.QWEN3_5,
    "qwen3_moe": llama.QWEN3_MOE,
    "roberta": bert.ROBERTA,
    "smollm3": llama.SMOLLM3,
    "t5": seq2seq.T5,
}
