"""What `--mode=check` prints: the model's inputs, the run's memory needs and a few scored samples."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax
import numpy as np

from rlhf_jax.arrays.batch import Batch
from rlhf_jax.core import online
from rlhf_jax.data.encoding import Example
from rlhf_jax.models import matmul
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.run.prepare import Run
from rlhf_jax.tools.plan import show_estimate
from rlhf_jax.workdir.logs import Display

CHECKED_ROWS = 3  # the number of rows that `check` samples and scores
SHOWN_IMAGE_SIZE = 48  # in characters
OPEN, CLOSE = "[[", "]]"  # `check` puts these around the tokens that are trained on


def show_settings(run: Run, display: Display) -> None:
    """Shows all that needs no weights, including the first rows whose prompt or completion was truncated."""
    display.say("\n".join(run.data.describe()))
    display.say(f"{run.loop.steps:,} steps of {run.config.train.batch_size} rows")
    _show_lengths(run, display)
    for part, column in ("prompt", "prompt_cut"), ("completion", "response_cut"):
        for examples in run.data.by_field.values():
            if (cut := examples.index[column]).any():
                first = int(cut.nonzero()[0][0])
                _show_example(run, display, examples[first], f", after its {part} lost {cut[first]:,} tokens")
                break
    source = run.networks.source
    ids = run.trainer.sampler.sampling.stop_tokens if run.algorithm.online else source.stop_tokens
    tokens = [f"{source.tokenizer.decode([i])!r} ({i})" for i in ids]
    display.say(f"Stop tokens: {', '.join(tokens) or 'none'}")
    if strings := run.config.generation.stop_strings:
        display.say(f"Stop strings: {', '.join(map(repr, strings))}")
    show_estimate(run.memory, display)


def show_rows(run: Run, display: Display, frozen: Params, trained: Params, step: int) -> None:
    """Shows one training row as the model sees it, and the model's samples or scores for a few rows."""
    examples = run.data.splits["train"]
    firsts = np.cumsum([0, *map(len, examples.sources.values())])[:-1]  # of each source in a mixture
    indices = list(firsts if len(firsts) > 1 else range(min(CHECKED_ROWS, len(examples))))
    if examples.summary.has_images:  # the row that is shown in full should have some
        shown = next((i for i in range(len(examples)) if examples[i].images), 0)
        indices = list(dict.fromkeys([shown, *indices]))
    rows = examples.batch(indices)
    if not run.algorithm.online:
        _show_example(run, display, examples[indices[0]])
    if run.algorithm.generates:
        _show_samples(run, display, frozen, trained, rows, step)
    elif preview := run.evaluators[0].preview:
        display.table(*preview(run.evaluators[0].measure(frozen, trained, rows, step), rows))


def _show_lengths(run: Run, display: Display) -> None:
    rows = []
    for split, examples in run.data.splits.items():
        for part in ["prompt"] if run.algorithm.data == "prompts" else ["prompt", "response"]:
            cut = examples.index[f"{part}_cut"]
            lengths = examples.index[part] + cut
            percentiles = np.percentile(lengths, [50, 90, 99, 100], method="higher")
            shares_cut = (cut > 0).mean(), cut.sum() / max(lengths.sum(), 1)
            rows.append([f"{split} {part}", *map(str, percentiles), *(f"{x:.1%}" for x in shares_cut)])
    display.table("Tokens before cutting", ["", "50%", "90%", "99%", "max", "rows cut", "tokens cut"], rows)


def _show_example(run: Run, display: Display, example: Example, remark: str = "") -> None:
    def decode(ids: Iterable[int]) -> str:
        return source.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    source = run.networks.source
    prompt = decode(example.prompt)
    if source.vision and example.images:
        token, count = decode([source.vision.token_id]), source.vision.tower.tokens
        prompt = prompt.replace(token * count, f"({count} x {token})")
    title = f"{example.where} as the model sees it{remark}, with trained tokens in {OPEN} {CLOSE}:"
    display.say(f"\n{title}", "bold")
    responses, masks = example.responses or [[]], example.trained or [[]]
    labels = ["chosen: ", "rejected: "] if len(responses) > 1 else [""]
    for label, ids, mask in zip(labels, responses, masks, strict=False):
        text = label + prompt
        for is_trained, pairs in itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
            span = decode(token for token, _ in pairs)
            text += f"{OPEN}{span}{CLOSE}" if is_trained else span
        display.say(f"{text}\n")
    for image in example.images:
        display.image(str(image), np.asarray(image.thumbnail(SHOWN_IMAGE_SIZE)))


def _show_samples(
    run: Run, display: Display, frozen: Params, trained: Params, rows: Batch, step: int
) -> None:
    sampling = run.trainer.sampler.sampling
    # The trainer computes the log-probs again, so that they can be compared with the sampler's.
    group = min(run.trainer.group, 2)
    trainer = dataclasses.replace(run.trainer, group=group, sampling=sampling, recompute_logprobs=True)
    rollout = online.collect(trainer, frozen, trained, rows, jax.random.key(trainer.seed), step)
    if run.algorithm.online:
        sequences = hosts.to_local(rollout.batch.sequences)
        in_response = sequences.response_mask[0, 0]
        example = run.data.splits["train"][rows.indices[0]]._replace(
            prompt=sequences.prompt[0][sequences.prompt_mask[0]].tolist(),
            responses=[sequences.response[0, 0][in_response].tolist()],
            trained=[sequences.action_mask[0, 0][in_response].tolist()],
        )
        _show_example(run, display, example)
    display.samples(step, rollout.samples)
    if not trainer.rewards.functions:
        display.say("There is no reward to try, as reward.functions is empty.")
    display.say(f"{rollout.statistics['finished'].mean():.0%} of these samples stopped by themselves.")
    # A logits processor drew from a distribution that the trainer cannot compute, so there is no comparison.
    if rollout.batch.logprobs_from_sampler:
        return
    gap = rollout.metrics["sampler_gap"]
    expected = "The sampler's filters explain any size." if sampling.filtered else _expected_rounding(run)
    display.say(f"Sampler and trainer log-probs differ by {gap:.1e} nats per token on average. {expected}")


def _expected_rounding(run: Run) -> str:
    module, dtype = run.networks.settings.module, np.dtype(run.networks.model.dtype).name
    if dtype == "float32" and matmul.exact_in_float32() and not (module and module.half_precision):
        return "In float32, rounding explains up to 1e-3."
    in_bfloat16 = "up to 0.2 in a sensitive model such as Pythia-160M, and over 2 on single tokens"
    if dtype == "bfloat16":
        text = f"In bfloat16, rounding explains {in_bfloat16}."
    elif dtype == "float16":
        text = f"Float16 rounds 8 times as finely as bfloat16, whose rounding explains {in_bfloat16}."
    else:
        text = f"These matmuls may round as coarsely as bfloat16, which explains {in_bfloat16}."
    if run.algorithm.online and run.trainer.options.applied_correction == "none":
        text += " To correct the loss for the difference, set rollout.sampler_cap, for example to 2."
    return text
