"""What offline methods share: a step is one update on fresh rows, and validation one pass over others."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from rlhf_jax import hosts, packing
from rlhf_jax.data.examples import Batch
from rlhf_jax.estimates import Estimates
from rlhf_jax.experience import Experience
from rlhf_jax.generation.rules import Sampling
from rlhf_jax.method import Collected, Method, Metrics, Probe, State, Term
from rlhf_jax.models.architecture import Params
from rlhf_jax.roles import Forward, Roles, stems
from rlhf_jax.sequences import map_groups


@dataclass(frozen=True)
class Passes:
    """The networks of an offline method, and the sizes in which they run."""

    roles: Roles
    batch_size: int
    microbatch_size: int  # responses a device, outside the backward pass
    logits_chunk: int
    pack: bool = True

    def forward(self, frozen: Params, trained: Params, batch: Experience) -> Forward:
        return Forward(self.roles, frozen, trained, batch, Sampling(1), self.logits_chunk)  # at temperature 1


def offline(
    passes: Passes,
    terms: Mapping[str, Term],
    measure: Callable[[Forward, Experience], Metrics],
    summarize: Callable[[Metrics], Estimates],
    *,
    with_reference: bool = False,
    whole_groups: bool = False,
    scores: Callable[[Batch], np.ndarray] | None = None,
) -> Method:
    """`measure` gives [B, G] arrays. `summarize` gets those of all validation rows, on the host.

    `scores(rows)` gives each row's reward, if the method reads one.
    """

    def experience(rows: Batch) -> Experience:
        batch = Experience(rows.sequences, rows.columns(rows.sequences.response.shape[1]))
        return hosts.spread(batch.replace(scores=scores(rows)[:, None]) if scores else batch)

    def packed(batch: Experience) -> Experience:
        if not passes.pack:
            return batch
        return batch.replace(sequences=packing.for_groups(batch.sequences, passes.microbatch_size))

    def add_reference(frozen: Params, batch: Experience) -> Experience:
        if not with_reference:
            return batch
        batch = batch.replace(stems=stems(passes.roles, frozen, batch.sequences))
        return batch.replace(ref_logprobs=passes.forward(frozen, {}, batch).ref_logprobs)

    @jax.jit
    def prepare(frozen: Params, batch: Experience) -> Experience:
        one_pass = functools.partial(add_reference, frozen)
        return map_groups(one_pass, batch, batch.mask.shape[:2], passes.microbatch_size)

    @jax.jit
    def measure_rows(frozen: Params, trained: Params, batch: Experience) -> Metrics:
        def one_pass(part: Experience) -> Metrics:
            part = add_reference(frozen, part)
            return measure(passes.forward(frozen, trained, part), part)

        return map_groups(one_pass, batch, batch.mask.shape[:2], passes.microbatch_size)

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        batch = prepare(frozen, packed(experience(rows))) if with_reference else experience(rows)
        return Collected(batch, (), {"length": rows.sequences.action_mask.sum(-1)}, [])

    probe = Probe(
        passes.batch_size,
        lambda frozen, trained, rows, _: hosts.own(measure_rows(frozen, trained, packed(experience(rows)))),
        summarize,
    )
    return Method(lambda _: (), collect, passes.forward, terms, whole_groups=whole_groups, probe=probe)
