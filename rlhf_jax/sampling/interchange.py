"""Translates a `Sampling` into Transformers' `generation_config.json`."""

from collections.abc import Iterator
from typing import Any

from rlhf_jax.sampling.rules import Sampling


def for_transformers(s: Sampling) -> dict[str, Any]:
    """Returns only the fields that the decoding mode uses, as Transformers refuses to save the others."""
    do_sample = s.beams == 1 and s.temperature > 0
    fields: dict[str, Any] = {
        "do_sample": do_sample,
        "num_beams": s.beams,
        "min_new_tokens": s.min_new_tokens or None,
        "repetition_penalty": float(s.repetition_penalty),
        "no_repeat_ngram_size": s.no_repeat_ngram_size,
        "eos_token_id": list(s.stop_tokens) or None,
        "stop_strings": list(s.stop_strings) or None,
        "suppress_tokens": [i for gap in s.tokenless for i in gap] or None,
        "length_penalty": s.length_penalty if s.beams > 1 else None,
    }
    if do_sample:  # always write top_k, as Transformers defaults it to 50
        fields |= {"temperature": float(s.temperature), "top_k": s.top_k, "top_p": s.top_p}
    return {name: value for name, value in fields.items() if value is not None}


def caveats(s: Sampling) -> Iterator[str]:
    if s.stop_strings:
        yield "Transformers' generate needs the argument tokenizer, to find the stop strings."
    if s.top_p_before_temperature and s.top_p < 1 and s.divisor != 1:
        yield "Transformers applies top-p after the temperature, but this run applied it before."
