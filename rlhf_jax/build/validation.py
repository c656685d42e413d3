"""The probes that a config's `evaluation` section asks for."""

import dataclasses
from collections.abc import Mapping

from ml_collections import ConfigDict

from rlhf_jax.algorithms import sft
from rlhf_jax.build import methods
from rlhf_jax.data.examples import Examples
from rlhf_jax.errors import UserError
from rlhf_jax.guided_networks import GuidedNetworks
from rlhf_jax.method import Probe
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.networks import Networks
from rlhf_jax.passes import Passes
from rlhf_jax.rollout import Rollouts
from rlhf_jax.training.perplexity import of_references
from rlhf_jax.training.sample_evaluation import Sampler


def samples_wanted(config: ConfigDict) -> bool:
    c = config.evaluation
    asked = c.generate or c.metrics or c.distinct or config.reward.functions
    return bool(asked) or config.algorithm in (*methods.ONLINE, "ilql")


def sampler(config: ConfigDict, model: Pretrained, networks: Networks, training: Rollouts) -> Sampler:
    """With the settings of training, it runs the very same sampler, which then compiles once."""
    c = config.evaluation
    group = (c.responses_per_prompt or (training.group if c.best_of == 1 else 1)) * c.best_of
    own = {name: c[name] for name in ("temperature", "beams") if c[name] is not None}
    sampling = dataclasses.replace(training.sampling, **own)
    changed = dataclasses.replace(training, sampling=sampling, scoring=training.sampling, group=group)
    return Sampler(
        training if (sampling, group) == (training.sampling, training.group) else changed,
        batch_size=max(config.train.batch_size * training.group // group, 1),
        seed=config.seed,
        encode=model.encode_continuation,
        best_of=c.best_of,
        win_rate=c.win_rate,
        distinct=c.distinct,
        guidance=networks.guidance if isinstance(networks, GuidedNetworks) else None,
        betas=c.betas,
    )


def perplexity(
    config: ConfigDict, model: Pretrained, passes: Passes, splits: Mapping[str, Examples]
) -> Probe:
    for split, examples in splits.items():
        if not examples.summary.filled.get("completion"):
            raise UserError(f"evaluation.perplexity needs a `completion`, which data.{split} lacks.")
    fitting = sft.sft(passes).probe
    assert fitting is not None
    return of_references(fitting, model, config.generation.max_new_tokens)
