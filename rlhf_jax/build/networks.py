"""The roles of a run, and their frozen and trained weights."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rlhf_jax import sharding
from rlhf_jax.errors import UserError
from rlhf_jax.generation.rules import Sampling
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.models.layers import HeadLayer
from rlhf_jax.models.overlays import fingerprint, frozen_depth, trainable
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.roles import Role, Roles


@dataclass(frozen=True)
class Networks:
    roles: Roles
    sources: dict[str, Pretrained]  # by the name of the base
    zero_head: bool  # a new value head starts at 0, not at random

    @classmethod
    def plan(cls, config: ConfigDict) -> "Networks":
        """Reads configs and tokenizers only, so that a mistake shows before any weight loads."""

        def role(source: Pretrained, base: str) -> Role:
            model = Transformer(source.arch, jnp.dtype(config.model.dtype), config.model.remat)
            return Role(model, base, frozen_depth(source.arch, config.model.trained_blocks))

        sources = {"base": Pretrained(config.model.name)}
        policy = role(sources["base"], "base")
        if config.critic.name:
            sources["critic_base"] = _reward_model(config.critic.name, sources["base"])
            critic = role(sources["critic_base"], "critic_base")
        else:
            model = dataclasses.replace(
                policy.model, arch=dataclasses.replace(policy.model.arch, head=Head())
            )
            critic = dataclasses.replace(
                policy, model=model, trunk="policy" if config.critic.trunk == "shared" else None
            )
        return cls(
            {"policy": policy, "reference": policy, "critic": critic}, sources, config.critic.zero_head
        )

    def load(self, seed: int) -> tuple[Params, Params, dict[str, str]]:
        """The frozen bases, the overlays that training starts from, and the bases' fingerprints."""
        bases = {name: source.load() for name, source in self.sources.items()}
        fingerprints = {name: fingerprint(base) for name, base in bases.items()}
        trained = sharding.create(self.initial, bases, jax.random.key(seed))
        return self.frozen(bases, trained), trained, fingerprints

    def initial(self, bases: Params, key: jax.Array) -> Params:
        """The overlays, as copies: the update donates them, and the reference must outlive that."""

        def own(role: Role) -> Params:
            return {} if role.trunk else trainable(bases[role.base], role.model.arch, role.depth)

        critic = self.roles["critic"]
        trained = {"policy": own(self.roles["policy"]), "critic": dict(own(critic))}
        trained["critic"].pop("lm_head", None)
        if "head" not in trained["critic"]:
            head = HeadLayer(Head()).init(key, jnp.zeros(critic.model.arch.width))["params"]
            trained["critic"]["head"] = jax.tree.map(jnp.zeros_like, head) if self.zero_head else head
        return jax.tree.map(jnp.copy, trained)

    def frozen(self, bases: Params, trained: Params) -> Params:
        """The bases in the compute type. A reward model's trained parts live on in the critic alone."""
        if "critic_base" in bases:
            rest = {
                name: part for name, part in bases["critic_base"].items() if name not in trained["critic"]
            }
            bases = bases | {"critic_base": rest}
        return {name: self.roles["policy"].model.cast(base) for name, base in bases.items()}


def _reward_model(name: str, policy: Pretrained) -> Pretrained:
    source = Pretrained(name, "classifier")
    if not source.arch.causal:
        raise UserError(
            f"critic.name: {name} is an encoder, which would see the future. Use a causal reward model."
        )
    if source.arch.head and source.arch.head.outputs != 1:
        raise UserError(
            f"critic.name: {name} has {source.arch.head.outputs} labels, but a reward model has one."
        )
    theirs, ours = source.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
    if not ours.items() <= theirs.items():
        raise UserError(
            f"critic.name: {name} has another vocabulary than {policy.name}, so it cannot read the policy's "
            "tokens. It can still be the reward; unset critic.name."
        )
    return source


def sampling(config: ConfigDict, source: Pretrained) -> Sampling:
    """The run's own settings. The checkpoint adds only its stop tokens."""
    stops = list(source.stop_tokens)
    for token in config.generation.stop_tokens:
        ids = source.tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else [token]
        if len(ids) != 1 or type(ids[0]) is not int or not 0 <= ids[0] < source.arch.vocab_size:
            raise UserError(
                f"generation.stop_tokens: {token!r} is not one token of {source.name}, but {ids}."
            )
        stops += ids
    fields = {field.name: config.generation[field.name] for field in dataclasses.fields(Sampling)}
    return dataclasses.replace(Sampling(**fields), stop_tokens=tuple(dict.fromkeys(stops)))
