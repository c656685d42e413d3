"""The supported families, by the `model_type` in `config.json`."""

from rlhf_jax.models.families import bert, gpt2
from rlhf_jax.models.family import Family

FAMILIES: dict[str, Family] = {
    "bert": bert.BERT,
    "distilbert": bert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "roberta": bert.ROBERTA,
}
