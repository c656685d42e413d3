"""Plans the roles from checkpoints, makes their weights, and exports them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from rlhf_jax import functional
from rlhf_jax.data import templates
from rlhf_jax.errors import UserError
from rlhf_jax.hf.export import export as export_model
from rlhf_jax.hf.export import rounded, rounded_overlay
from rlhf_jax.hf.model_card import Provenance
from rlhf_jax.hf.peft_export import export_peft
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import adapters
from rlhf_jax.models.architecture import Architecture, Head, Params, signature
from rlhf_jax.models.attention import CHOICES
from rlhf_jax.models.layers import HeadLayer
from rlhf_jax.models.overlays import frozen_depth, overlay, trainable
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.rl.roles import TARGET, Forward, Role, Roles, params_of
from rlhf_jax.sampling.decoders import LogitsProcessor
from rlhf_jax.settings import POSITIVE, setting

Say = Callable[[str], None]  # shows a line to the user
_WITH_LORA = (lambda s: s.lora_rank, "without model.lora_rank")


@dataclass(frozen=True)
class ModelSettings:
    """The checkpoint, how to compute it, and which of its weights train."""

    name: str = setting("", location=True)
    dtype: str = setting("float32", functional.DTYPES)
    matmul_precision: str | None = setting(None, ("highest", "high", "default"), free=True)
    remat: bool = setting(False, free=True)
    attention: str = setting("auto", CHOICES, free=True)
    added_tokens: tuple[str, ...] = ()  # if there are any, the token table trains too
    type_markers: tuple[str, ...] = ()
    trained_blocks: int | None = None
    lora_rank: int | None = setting(None, POSITIVE)
    lora_alpha: float | None = setting(None, POSITIVE, needs=_WITH_LORA)  # twice the rank if unset
    lora_targets: tuple[str, ...] = setting(adapters.TARGETS, needs=_WITH_LORA)
    adapter_width: int | None = setting(None, POSITIVE)
    chat_template: str | None = None  # "tools" or a Jinja file, in place of the checkpoint's

    def __post_init__(self) -> None:
        if not self.name:
            raise UserError("model.name is empty. Give a hub name or a folder.")
        if self.lora_rank and self.adapter_width:
            raise UserError("Set model.lora_rank or model.adapter_width, not both.")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0

    def source(self) -> Pretrained:
        template = templates.named(self.chat_template) if self.chat_template else None
        return Pretrained(self.name, "lm", self.added_tokens, self.type_markers, chat_template=template)

    def role(self, source: Pretrained, base: str = "base") -> Role:
        model = Transformer(source.arch, functional.compute_dtype(self.dtype), self.remat, self.lora_scale)
        depth = None if self.added_tokens else frozen_depth(source.arch, self.trained_blocks)
        return Role(model, base, depth)

    def overlay(self, role: Role, base: Params, key: jax.Array) -> Params:
        tables = {"embed": {"tokens": base["embed"]["tokens"]}}
        if "lm_head" in base:
            tables["lm_head"] = base["lm_head"]
        return overlay(self._blocks(role.model.arch, base, key), tables if self.added_tokens else {})

    def _blocks(self, arch: Architecture, base: Params, key: jax.Array) -> Params:
        depth = frozen_depth(arch, self.trained_blocks)
        if self.lora_rank:
            return adapters.lora(base, arch, key, rank=self.lora_rank, targets=self.lora_targets, depth=depth)
        if self.adapter_width:
            return adapters.bottleneck(base, arch, key, width=self.adapter_width, depth=depth)
        return dict(trainable(base, arch, depth))


@dataclass(frozen=True)
class ReferenceSettings:
    name: str | None = setting(None, location=True)  # None is the model that the policy starts from


@dataclass(frozen=True)
class CriticSettings:
    trunk: str = setting("shared", ("shared", "separate"))
    name: str | None = setting(None, location=True)
    from_reward: bool = False
    new_head: bool = False  # even if model.name is an export with a value head
    zero_head: bool = setting(
        False,
        needs=(lambda s: not (s.name or s.from_reward), "on a critic from a reward model"),
    )


@dataclass(frozen=True)
class Networks:
    """A policy, its reference and perhaps a critic. An algorithm with other networks has a subclass."""

    roles: Roles
    sources: dict[str, Pretrained]  # by the name of the base
    settings: ModelSettings
    zero_head: bool  # a new value head starts at 0, not at random
    # The critic starts from the value head that was exported with the policy.
    keeps_head: bool = dataclasses.field(default=False, kw_only=True)
    forward: ClassVar[type[Forward]] = Forward
    provenance: Provenance | None = dataclasses.field(default=None, kw_only=True)  # for the exports

    @classmethod
    def plan(cls, settings: ModelSettings, critic: CriticSettings | None = None) -> "Networks":
        """Reads configs and tokenizers only, so that a mistake shows before any weight loads."""
        sources = {"base": settings.source()}
        roles = dict.fromkeys(["policy", "reference"], settings.role(sources["base"]))
        if critic and critic.name:
            sources["critic_base"] = _reward_model(critic.name, sources["base"])
            roles["critic"] = settings.role(sources["critic_base"], "critic_base")
        elif critic:
            roles["critic"] = _new_critic(roles["policy"], shared=critic.trunk == "shared")
        keeps_head = bool(critic and not (critic.name or critic.new_head)) and sources["base"].has_value_head
        return cls(roles, sources, settings, bool(critic and critic.zero_head), keeps_head=keeps_head)

    @property
    def source(self) -> Pretrained:
        return self.sources["base"]

    @property
    def vocabulary_heads(self) -> int:
        """How many outputs as wide as the vocabulary an update computes."""
        return 1

    @property
    def carried(self) -> tuple[str, ...]:
        """The fields of the method's carry that `steering` reads, each a copy of the policy's overlay."""
        return ()

    def steering(self, trained: Params, beta: float | None = None) -> LogitsProcessor | None:
        """What guides these networks' sampling, if anything does."""
        return None

    def shifted(self, trained: Params, offset: float | None) -> Params:
        """The weights with the result of the algorithm's `offset` applied."""
        return trained

    def has_stored_heads(self, bases: Params) -> bool:
        """Whether the checkpoint came with heads that even an untrained export must keep."""
        return self.keeps_head

    def check_length(self, prompt: int, response: int) -> None:
        for role in self.roles.values():
            role.model.check_length(prompt, response)

    @property
    def model(self) -> Transformer:
        """The policy's, or that of the one role which stands in its place."""
        return next(iter(self.roles.values())).model

    def checked(self) -> "Networks":
        """Refuses impossible adapters, and gives each role the kernel that `attention.choose` picks."""
        jax.eval_shape(self.initial, self.shapes(), jax.random.key(0))
        roles = {
            name: dataclasses.replace(role, model=role.model.fused(self.settings.attention))
            for name, role in self.roles.items()
        }
        return dataclasses.replace(self, roles=roles)

    def with_value_head(self) -> "Networks":
        critic = _new_critic(self.roles["policy"], shared=True)
        return dataclasses.replace(self, roles={**self.roles, "critic": critic})

    def with_frozen(self, role: str, name: Any) -> "Networks":
        """The same with the model `name` as a frozen role, or as the reference. None changes nothing."""
        if name is None:
            return self
        if role != "reference" and role in (*self.roles, *self.sources, "critic", TARGET):
            raise UserError(f"A frozen role cannot be called {role!r}, a name that is taken.")
        other = Pretrained(str(name))
        if other.tokenizer.get_vocab() != self.source.tokenizer.get_vocab():
            raise UserError(f"The {role} {name} has another vocabulary than {self.source.name}.")
        roles = {**self.roles, role: Role(Transformer(other.arch, self.model.dtype), role)}
        return dataclasses.replace(self, roles=roles, sources=self.sources | {role: other})

    def shapes(self) -> Params:
        return {name: source.shapes() for name, source in self.sources.items()}

    def bases(self) -> Params:
        """Each checkpoint's weights, in the types of `loaded_shapes`."""
        return {name: self.sources[name].load(like) for name, like in self.loaded_shapes().items()}

    def loaded_shapes(self) -> Params:
        """Weights that training starts from are loaded in float32, and the others in the compute type."""
        shapes = self.shapes()
        loaded = {name: jax.eval_shape(self.model.cast, base) for name, base in shapes.items()}
        for name, trained in jax.eval_shape(self.initial, shapes, jax.random.key(0)).items():
            if role := self.roles.get(name):
                exact = _without(shapes[role.base], _without(shapes[role.base], trained))
                loaded[role.base] = overlay(loaded[role.base], exact)
        return loaded

    def load(self, seed: int) -> tuple[Params, Params, dict[str, str]]:
        """The frozen bases, the overlays that training starts from, and the bases' fingerprints."""
        bases = self.bases()
        fingerprints = self.fingerprints(bases)
        trained = sharding.create(self.initial, bases, jax.random.key(seed))
        return self.frozen(bases, trained), trained, fingerprints

    def fingerprints(self, bases: Params) -> dict[str, str]:
        """Of each base's weights, architecture and stop tokens, by the field or role that names it."""
        fields = {"base": "model.name", "critic_base": "critic.name", "reference": "reference.name"}
        return {
            fields.get(name, name): source.fingerprint(
                source.unrounded(bases[name]), [signature(source.arch), sorted(source.stop_tokens)]
            )
            for name, source in self.sources.items()
        }

    def initial(self, bases: Params, key: jax.Array) -> Params:
        """The overlays, as copies: the update donates them, and the reference must outlive that."""
        policy, (policy_key, critic_key, head_key) = self.roles["policy"], jax.random.split(key, 3)
        trained = {"policy": self.settings.overlay(policy, bases[policy.base], policy_key)}
        if critic := self.roles.get("critic"):
            own = {} if critic.trunk else self.settings.overlay(critic, bases[critic.base], critic_key)
            own.pop("lm_head", None)
            head = self.source.side("value_head") if self.keeps_head else bases[critic.base].get("head")
            trained["critic"] = own | {"head": head or self.new_head(head_key)}
        return jax.tree.map(jnp.copy, trained)

    def initial_with_head(self, role: str, bases: Params, key: jax.Array, new_head: Callable) -> Params:
        """`initial` for a single role. Any head that its checkpoint has replaces those parts of a new one."""
        trunk_key, head_key = jax.random.split(key)
        own = self.settings.overlay(self.roles[role], bases["base"], trunk_key)
        head = overlay(new_head(head_key), bases["base"].get("head", {}))
        return jax.tree.map(jnp.copy, {role: own | {"head": head}})

    def new_head(self, key: jax.Array) -> Params:
        head = HeadLayer(Head()).init(key, jnp.zeros(self.source.arch.width))["params"]
        return jax.tree.map(jnp.zeros_like if self.zero_head else jnp.asarray, head)

    def frozen(self, bases: Params, trained: Params) -> Params:
        """The bases in the compute type. A reward model's trained leaves live on in the critic alone."""
        if "critic_base" in bases:
            bases = bases | {"critic_base": _without(bases["critic_base"], trained["critic"])}
        return {name: self.model.cast(base) for name, base in bases.items()}

    def unrounded(self, frozen: Params) -> Params:
        """For `export`: frozen weights that were rounded for computing are exported as they came."""
        return {name: source.unrounded(frozen[name]) for name, source in self.sources.items()}

    def as_exported(self, frozen: Params, trained: Params, dtype: str) -> tuple[Params, Params]:
        """The weights that an export in `dtype` holds, for evaluation: LoRA is merged, and then all rounded.

        A critic that is only a head stays as it is, since it goes into the side file in float32.
        """
        stored, frozen, trained = self.unrounded(frozen), dict(frozen), dict(trained)
        scale = self.settings.lora_scale
        for name, role in self.roles.items():
            if name in trained and not role.trunk:
                changed = rounded_overlay(stored[role.base], trained[name], scale, dtype)
                # The reference keeps the unrounded originals of the weights that training changed.
                untouched = _without(frozen[role.base], changed)
                frozen[role.base] = overlay(frozen[role.base], rounded(untouched, dtype))
                trained[name] = changed
        return frozen, trained

    def export(self, frozen: Params, trained: Params, folder: Path, say: Say, dtype: Any) -> None:
        """Writes the policy to `folder`, and beside it `_adapter` (for PEFT) and a separate `_critic`."""
        critic, policy = self.roles.get("critic"), params_of(self.roles, "policy", frozen, trained)
        if critic and critic.trunk:
            policy |= trained["critic"]
        self.write(self.source, policy, folder, say, dtype=dtype)
        self.export_lora("policy", trained, folder, say)
        if critic and not critic.trunk:
            beside = folder.with_name(f"{folder.name}_critic")
            arch = dataclasses.replace(critic.model.arch, lm_head=None, logit_bias=False)
            params = params_of(self.roles, "critic", frozen, trained)
            self.write(self.sources[critic.base], params, beside, say, arch=arch, dtype=dtype)

    def export_lora(self, role: str, trained: Params, folder: Path, say: Say, **options: Any) -> None:
        """Writes a role's LoRA factors, if it has any, beside its export in `folder`."""
        if self.settings.lora_rank and (self.source.adapter or self.settings.added_tokens):
            say("There are no PEFT files, as their base has added tokens or is an adapter.")
        elif self.settings.lora_rank:
            beside, arch = folder.with_name(f"{folder.name}_adapter"), self.roles[role].model.arch
            self.write(self.source, trained[role], beside, say, export_peft, arch=arch, **options)

    def write(
        self,
        source: Pretrained,
        params: Params,
        folder: Path,
        say: Say,
        writer: Any = export_model,
        **options: Any,
    ) -> None:
        options["provenance"] = self.provenance
        notices = writer(source, params, folder, lora_scale=self.settings.lora_scale, **options)
        say(" ".join([f"Exported {folder}.", *notices]))


def _without(tree: Params, other: Params) -> Params:
    """The leaves that `other` lacks. Branches stay, even if empty."""
    return {
        name: _without(part, other.get(name, {})) if isinstance(part, dict) else part
        for name, part in tree.items()
        if isinstance(part, dict) or name not in other
    }


def _new_critic(policy: Role, *, shared: bool) -> Role:
    return dataclasses.replace(policy.with_head(Head()), trunk="policy" if shared else None)


def _reward_model(name: str, policy: Pretrained) -> Pretrained:
    source = Pretrained(name, "classifier", added_tokens=policy.added_tokens)
    if not source.arch.causal:
        raise UserError(
            f"critic.name: {name} is an encoder, which would see the future. Use a causal reward model."
        )
    if source.arch.head and source.arch.head.outputs != 1:
        raise UserError(
            f"critic.name: {name} has {source.arch.head.outputs} labels, but a reward model has one."
        )
    vocabulary, needed = source.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
    if not needed.items() <= vocabulary.items():
        raise UserError(
            f"critic.name: {name} has another vocabulary than {policy.name}, so it cannot read the policy's "
            "tokens. It can still be the reward; unset critic.name."
        )
    return source
