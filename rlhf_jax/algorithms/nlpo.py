"""NLPO (Ramamurthy et al. 2023): PPO over the tokens that a lagged copy of the policy finds likely.

The sampler stores each step's allowed tokens with the sequences. Training renormalises the log-probs and the
entropy over those tokens. PPO's KL penalty still uses log-probs normalised over the whole vocabulary.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.algorithms.ppo import PPO, PPOSettings
from rlhf_jax.extend import (
    TARGET,
    Backlog,
    CriticSettings,
    DecodeBatch,
    Decoder,
    LogitsProcessor,
    Model,
    ModelSettings,
    Networks,
    Params,
    Request,
    UserError,
    model_decoder,
    overlay,
    top_k_mask,
    top_p_mask,
    tree_where,
)
from rlhf_jax.settings import FINITE, POSITIVE, section, setting


@dataclass(frozen=True)
class MaskSettings:
    mask_type: str = setting("learned_top_k", ("learned_top_k", "learned_top_p", "topk"))
    # The k of top-k (-1 allows all tokens) or the p of top-p, depending on `mask_type`.
    top_mask: float = setting(100.0, FINITE, static=True)
    min_tokens_to_keep: int = setting(
        100, needs=(lambda s: s.mask_type == "learned_top_p", "unless nlpo.mask_type is 'learned_top_p'")
    )
    refresh_every: int = setting(
        1000, POSITIVE, needs=(lambda s: s.mask_type != "topk", "when nlpo.mask_type is 'topk'")
    )
    mask_evaluation: bool = False  # also apply the token mask outside training, e.g. in validation

    def __post_init__(self) -> None:
        top, by_mass = self.top_mask, self.mask_type == "learned_top_p"
        if not (0 < top <= 1 if by_mass else top == -1 or (top >= 1 and top % 1 == 0)):
            wanted = "a probability above 0" if by_mass else "a whole number of tokens, or -1 for all"
            raise UserError(f"nlpo.top_mask is {top}, but {self.mask_type!r} takes {wanted}.")

    @property
    def learned(self) -> bool:
        """True if the allowed tokens come from an older copy of the policy, not from the current policy."""
        return self.mask_type != "topk"


@dataclass(frozen=True)
class NLPOSettings(PPOSettings):
    mask: MaskSettings = section("nlpo", MaskSettings())


def allowed_tokens(logits: jax.Array, settings: MaskSettings, special_ids: tuple[int, ...] = ()) -> jax.Array:
    """Returns a mask [..., V] of the tokens that may be sampled, by top-k or top-p.

    Top-p keeps a token if the total probability of all likelier tokens is at most p.
    """
    size, by_mass = logits.shape[-1], settings.mask_type == "learned_top_p"
    count = max(settings.min_tokens_to_keep, 1) if by_mass else int(settings.top_mask)
    if not 0 < count < size or (by_mass and settings.top_mask >= 1):
        return jnp.ones(logits.shape, bool)
    kept = top_k_mask(logits, count) | jnp.isin(jnp.arange(size), jnp.asarray(special_ids, jnp.int32))
    if by_mass:
        kept |= top_p_mask(logits, jnp.nextafter(jnp.float32(settings.top_mask), 1))
    return kept


class TokenMask(LogitsProcessor):
    """Restricts sampling to the tokens that NLPO allows.

    `lagged` is a pytree field, so refreshed weights reach the jitted sampler without recompilation.
    """

    lagged: Params  # an earlier copy of the policy's trained weights; empty for mask_type "topk"
    settings: MaskSettings = struct.field(pytree_node=False)
    special_ids: tuple[int, ...] = struct.field(pytree_node=False, default=())  # always allowed
    masks_tokens = True
    reads_chunks = True

    @property
    def policy_copies(self) -> int:
        return int(self.settings.learned)

    def for_decoding(self, params: Params, convert: Callable[[Params], Params]) -> "TokenMask":
        return self.replace(lagged=convert(overlay(params, self.lagged))) if self.settings.learned else self

    def decoder(self, model: Model, params: Params, request: Request) -> Decoder:
        sampling, policy = request.sampling, model_decoder(model, params, request)
        special_ids = (*self.special_ids, *sampling.stop_tokens)
        if not self.settings.learned:
            return policy._replace(
                allow=lambda _, batch, logits: allowed_tokens(logits, self.settings, special_ids)
            )
        lagged = model_decoder(model, self.lagged, request, output=lambda hidden, _: hidden)

        def step(caches: tuple, tokens: jax.Array, batch: DecodeBatch) -> tuple[jax.Array, tuple]:
            logits, cache = policy.step(caches[0], tokens, batch)
            hidden, lagged_cache = lagged.step(caches[1], tokens, batch)
            return logits, (cache, lagged_cache, batch.computed.put(hidden))

        def read(caches: tuple, backlog: Backlog) -> tuple[tuple, jax.Array]:
            cache, start = model.read(params, caches[0], backlog)
            return (cache, model.read(self.lagged, caches[1], backlog)[0], caches[2]), start

        def allow(caches: tuple, batch: DecodeBatch, logits: jax.Array) -> jax.Array:
            hidden, slots = batch.computed.take((caches[2], batch.slots))
            # Stop tokens are banned before ranking while the response is below its minimum length. Otherwise
            # the mask could allow only stop tokens, and leave nothing to sample.
            ranked = sampling.forbid(model.logits(self.lagged, hidden), slots)
            return allowed_tokens(ranked, self.settings, special_ids)

        hidden = jnp.zeros((*policy.first.shape, model.arch.width), model.dtype)
        return policy._replace(step=step, cache=(policy.cache, lagged.cache, hidden), allow=allow, read=read)


def with_mask(networks: Networks, settings: MaskSettings) -> Networks:
    special_ids = tuple(networks.source.tokenizer.all_special_ids)

    def processor(trained: Params, training: bool) -> TokenMask | None:
        if training or settings.mask_evaluation:
            return TokenMask(trained.get(TARGET, {}), settings, special_ids)
        return None

    return networks.with_logits_processor(processor)


def networks(model: ModelSettings, critic: CriticSettings | None, settings: NLPOSettings) -> Networks:
    """Builds PPO's networks, with a lagged copy of the policy as a target network if the mask needs one."""
    model.require_checkpoint("NLPO")
    masked = with_mask(Networks.of_policy(model, critic), settings.mask)
    if not settings.mask.learned:
        return masked
    return dataclasses.replace(masked, initial_target=lambda trained: trained["policy"])


def refresh(trained: Params, step: jax.Array, settings: NLPOSettings) -> Params:
    """Every `refresh_every` rollouts, copies the policy's weights to the lagged copy of the policy."""
    if not settings.mask.learned:
        return trained
    is_due = (step + 1) % settings.mask.refresh_every == 0
    return trained | {TARGET: tree_where(is_due, trained["policy"], trained[TARGET])}


NLPO = dataclasses.replace(
    PPO,
    name="nlpo",
    settings=NLPOSettings,
    settings_section="ppo",
    networks=networks,
    before_update=refresh,
    defaults={"optimizer.learning_rate": 1e-6, "kl.coef": 0.1},
)
