"""NLPO (Ramamurthy et al. 2023): PPO over the tokens that a lagged copy of the policy finds likely.

The sampler stores each step's allowed set with the sequences. From there on `Forward` renormalises the
log-probs and the entropy over it, and PPO's KL penalty reads the raw ones.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.algorithms.ppo import PPO
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.data.datasets import Batch
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Collected, Method, State
from rlhf_jax.rl.networks import Networks
from rlhf_jax.rl.online import online
from rlhf_jax.rl.passes import Compile
from rlhf_jax.sampling.decode import Decoder
from rlhf_jax.sampling.decoders import LogitsProcessor, Request, plain_decoder
from rlhf_jax.sampling.rules import top_k_mask, top_p_mask
from rlhf_jax.settings import FINITE, POSITIVE, declared, derived, from_config, setting


@dataclass(frozen=True)
class NLPOSettings:
    """Which tokens are allowed. Calling it gives the mask."""

    mask_type: str = setting("learned_top_k", ("learned_top_k", "learned_top_p", "topk"))
    top_mask: float = setting(100.0, FINITE)  # k, where -1 is all, or p
    min_tokens_to_keep: int = setting(
        100, needs=(lambda s: s.mask_type == "learned_top_p", "unless nlpo.mask_type is 'learned_top_p'")
    )
    refresh_every: int = setting(
        1000, POSITIVE, needs=(lambda s: s.mask_type != "topk", "when nlpo.mask_type is 'topk'")
    )
    mask_evaluation: bool = False  # validation, the other modes and the run's `Policy` use the mask too
    special_ids: tuple[int, ...] = derived(())  # always allowed

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        top, by_mass = self.top_mask, self.mask_type == "learned_top_p"
        if not (0 < top <= 1 if by_mass else top == -1 or (top >= 1 and top % 1 == 0)):
            wanted = "a probability above 0" if by_mass else "a whole number of tokens, or -1 for all"
            yield f"nlpo.top_mask is {top}, but {self.mask_type!r} takes {wanted}."
        if config and config.generation.beams > 1:
            yield "NLPO's mask needs sampled rollouts. Set generation.beams to 1, or use evaluation.beams."
        if config and self.mask_evaluation and (config.evaluation.beams or 1) > 1:
            yield "Beam search cannot apply NLPO's mask. Unset evaluation.beams or nlpo.mask_evaluation."

    @property
    def learned(self) -> bool:
        """Whether the mask model ranks the tokens, rather than the policy itself."""
        return self.mask_type != "topk"

    def __call__(self, logits: jax.Array) -> jax.Array:
        """[..., V] -> [..., V]. Top-p keeps a token if the mass of the likelier ones is at most p."""
        size, by_mass = logits.shape[-1], self.mask_type == "learned_top_p"
        count = max(self.min_tokens_to_keep, 1) if by_mass else int(self.top_mask)
        if not 0 < count < size or (by_mass and self.top_mask >= 1):
            return jnp.ones(logits.shape, bool)
        kept = top_k_mask(logits, count) | jnp.isin(
            jnp.arange(size), jnp.asarray(self.special_ids, jnp.int32)
        )
        if by_mass:
            kept |= top_p_mask(logits, jnp.nextafter(jnp.float32(self.top_mask), 1))
        return kept


class Restriction(LogitsProcessor):
    """NLPO's sampling. The mask model's weights are an argument, so a refresh always reaches the sampler."""

    lagged: Params  # an earlier copy of the policy's overlay; empty if the rule is not learned
    rule: NLPOSettings = struct.field(pytree_node=False)

    def for_sampling(self, params: Params, convert: Callable[[Params], Params]) -> "Restriction":
        """With the mask model's whole tree in the sampler's layout, as `decoder` needs it."""
        return self.replace(lagged=convert(overlay(params, self.lagged))) if self.rule.learned else self

    def decoder(self, model: Transformer, params: Params, request: Request) -> Decoder:
        if (sampling := request.sampling).beams > 1:
            raise UserError(f"beams is {sampling.beams}, but beam search cannot apply NLPO's mask. Use 1.")
        rule = dataclasses.replace(self.rule, special_ids=(*self.rule.special_ids, *sampling.stop_tokens))
        policy = plain_decoder(model, params, request)
        if not rule.learned:
            return policy._replace(allow=lambda state, logits, rows: rule(logits))
        masker = plain_decoder(model, self.lagged, request, lambda hidden, _: hidden)

        def step(state: tuple, tokens: jax.Array, rows: DecodeBatch) -> tuple[jax.Array, tuple]:
            logits, cache = policy.step(state[0], tokens, rows)
            hidden, lagged_cache = masker.step(state[1], tokens, rows)
            return logits, (cache, lagged_cache, rows.computed.put(hidden))

        def allow(state: tuple, logits: jax.Array, rows: DecodeBatch) -> jax.Array:
            hidden, slots = rows.computed.take((state[2], rows.slots))
            # Ranked after the minimum length, or a set of stop tokens alone could leave nothing to say.
            return rule(sampling.forbid(model.logits(self.lagged, hidden), slots))

        hidden = jnp.zeros((*policy.first.shape, model.arch.width), model.dtype)
        return policy._replace(step=step, state=(policy.state, masker.state, hidden), allow=allow)


class Carry(NamedTuple):
    ppo: Any
    lagged: Params  # the mask model's overlay


@dataclass(frozen=True)
class MaskedNetworks(Networks):
    """Networks that sample under the mask outside training too."""

    rule: NLPOSettings

    @classmethod
    def of(cls, plain: Networks, settings: Mapping[str, Any]) -> "MaskedNetworks":
        """`settings` are some of the fields of a config's `nlpo` section."""
        known = declared(NLPOSettings)
        if not (hasattr(settings, "items") and known.keys() >= set(settings)):
            raise UserError(f"nlpo is {settings!r}, but must be a dict with keys among: {', '.join(known)}.")
        for name, value in settings.items():
            if known[name].kind in (int, float) and type(value) not in (int, known[name].kind):
                raise UserError(f"nlpo.{name} is {value!r}, but must be of type {known[name].kind.__name__}.")
            known[name].check(f"nlpo.{name}", value)
        rule = NLPOSettings(**settings, special_ids=tuple(plain.source.tokenizer.all_special_ids))
        if message := next(rule.conflicts(None, training=False), None):
            raise UserError(message)
        return cls(**vars(plain), rule=rule)

    @property
    def carried(self) -> tuple[str, ...]:
        return ("lagged",) if self.rule.learned else ()

    def steering(self, trained: Params, beta: float | None = None) -> Restriction:
        """Without lagged weights, as before training or in an export, the policy is its own mask model."""
        lagged: Any = trained.get("lagged", trained.get("policy", {})) if self.rule.learned else {}
        return Restriction(lagged, self.rule)


def _networks(plain: Networks, config: Any) -> Networks:
    return MaskedNetworks.of(plain, config.nlpo) if config.nlpo.mask_evaluation else plain


def build(setup: Setup) -> Method:
    """The mask model becomes the policy after every `refresh_every`-th rollout, before its update."""
    ppo, special = online(setup), tuple(setup.rollouts.tokenizer.all_special_ids)
    rule = from_config(NLPOSettings, setup.config.nlpo, special_ids=special)

    def snapshot(trained: Params) -> Params:
        return jax.tree.map(jnp.copy, trained["policy"]) if rule.learned else {}  # the update donates both

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        inner, lagged = state.carry
        found = ppo.collect(frozen, state.replace(carry=inner), rows, key, Restriction(lagged, rule))
        if (int(state.step) + 1) % rule.refresh_every == 0:
            lagged = snapshot(state.trained)
        return found._replace(carry=Carry(found.carry, lagged))

    def plan(compile_: Compile, frozen: Params, state: State, rows: Batch) -> Experience:
        inner, lagged = state.carry
        return ppo.plan(compile_, frozen, state.replace(carry=inner), rows, Restriction(lagged, rule))

    return dataclasses.replace(
        ppo, carry=lambda trained: Carry(ppo.carry(trained), snapshot(trained)), collect=collect, plan=plan
    )


NLPO = dataclasses.replace(
    PPO,
    name="nlpo",
    settings_section="ppo",
    more_sections={"nlpo": NLPOSettings},
    build=build,
    amend_networks=_networks,
    defaults={"optimizer.learning_rate": 1e-6, "kl.coef": 0.1},
    masks_tokens=True,
    policy_copies=lambda config: int(from_config(NLPOSettings, config.nlpo).learned),
)
