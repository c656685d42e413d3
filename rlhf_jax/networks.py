"""`Networks` ties the roles to checkpoints: it loads them, makes the weights that train, and exports them."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike

from rlhf_jax.core.roles import TARGET, Role, Roles
from rlhf_jax.data import templates
from rlhf_jax.errors import UserError
from rlhf_jax.flax_module import FlaxModel, FlaxModule, FlaxSource
from rlhf_jax.hf.export import Provenance, rounded, rounded_overlay
from rlhf_jax.hf.export import export as export_model
from rlhf_jax.hf.peft_export import export_peft
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import adapters, attention
from rlhf_jax.models.architecture import Architecture, Head, Params, signature
from rlhf_jax.models.attention import CHOICES
from rlhf_jax.models.layers import HeadLayer
from rlhf_jax.models.overlays import frozen_depth, overlay, trainable
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling.decode import LogitsProcessor
from rlhf_jax.settings import POSITIVE, setting

DTYPES = ("float32", "bfloat16")
STORED_HEAD = "stored_head"  # the entry of `Networks.bases` that holds the head of an export
GIVE_MODULE = "Give it in Python, as `model=rlhf_jax.from_flax(module, tokenizer)`."
_WITH_LORA = (lambda s: s.lora_rank, "without model.lora_rank")


def compute_dtype(dtype: DTypeLike) -> jnp.dtype:
    if getattr(dtype, "__name__", str(dtype)) not in DTYPES:
        raise UserError(f"dtype is {dtype!r}. Choose 'float32' or 'bfloat16'.")
    return jnp.dtype(dtype)


@dataclass(frozen=True)
class ModelSettings:
    """The checkpoint, how to compute it, and which of its weights train."""

    name: str = setting("", location=True)
    module: FlaxModule | None = None  # if set, it is the policy, and `name` is only a label
    dtype: str = setting("float32", DTYPES)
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
        if not (self.name or self.module):
            raise UserError("model.name is empty. Give a hub name or a folder, or a Flax module as `model=`.")
        if not isinstance(self.module, FlaxModule | None):
            shown = self.module if isinstance(self.module, str) else f"a {type(self.module).__name__}"
            raise UserError(f"The model is {shown}, which is not what `from_flax` returns. {GIVE_MODULE}")
        if self.lora_rank and self.adapter_width:
            raise UserError("Set model.lora_rank or model.adapter_width, not both.")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0

    def require_checkpoint(self, feature: str) -> None:
        """Refuses a Flax module, for a feature that needs the library's own transformer."""
        if self.module:
            raise UserError(f"{feature} needs a Hugging Face checkpoint, but the model is a Flax module.")

    def source(self) -> Pretrained:
        """Opens the checkpoint as a language model. Nothing is read until it is needed."""
        template = templates.named(self.chat_template) if self.chat_template else None
        if self.module:
            return FlaxSource(self.module.name, chat_template=template, module=self.module)
        return Pretrained(
            self.name, added_tokens=self.added_tokens, type_markers=self.type_markers, chat_template=template
        )

    def role(self, source: Pretrained, base: str = "base") -> Role:
        """Returns a role that trains, on the checkpoint `source`."""
        if isinstance(source, FlaxSource):
            return Role(FlaxModel(source.module, source.arch), base, trains=True)
        options = compute_dtype(self.dtype), self.remat, self.lora_scale
        model = Transformer(source.arch, *options, second_type=source.second_type).fused(self.attention)
        depth = None if self.added_tokens else frozen_depth(source.arch, self.trained_blocks)
        return Role(model, base, depth, trains=True)

    def trained_part(self, arch: Architecture, base: Params, key: jax.Array) -> Params:
        """Returns the weights that train: new adapters or base weights, and embeddings for added tokens."""
        depth = frozen_depth(arch, self.trained_blocks)
        if self.lora_rank:
            part = adapters.lora(base, arch, key, rank=self.lora_rank, targets=self.lora_targets, depth=depth)
        elif self.adapter_width:
            part = adapters.bottleneck(base, arch, key, width=self.adapter_width, depth=depth)
        else:
            part = dict(trainable(base, arch, depth))
        if not self.added_tokens:
            return part
        lm_head = {"lm_head": base["lm_head"]} if "lm_head" in base else {}
        return overlay(part, {"embed": {"tokens": base["embed"]["tokens"]}} | lm_head)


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


class Destination(NamedTuple):
    """Where and how an export is written."""

    folder: Path
    dtype: str
    say: Callable[[str], None]  # shows a line to the user
    provenance: Provenance | None = None  # for the model card and the generation settings

    def beside(self, suffix: str) -> "Destination":
        return self._replace(folder=self.folder.with_name(f"{self.folder.name}_{suffix}"))


def export_policy(networks: "Networks", frozen: Params, trained: Params, to: Destination) -> None:
    """Writes the policy, and beside it the folders `_adapter` (for PEFT) and `_critic`, where they apply."""
    critic, policy = networks.roles.get("critic"), networks.roles.params("policy", frozen, trained)
    if critic and critic.trunk:
        policy |= trained["critic"]
    networks.write(networks.source, policy, to)
    networks.write_lora("policy", trained, to)
    if critic and not critic.trunk:
        arch = dataclasses.replace(critic.model.arch, lm_head=None, logit_bias=False)
        params = networks.roles.params("critic", frozen, trained)
        networks.write(networks.sources[critic.base], params, to.beside("critic"), arch=arch)


@dataclass(frozen=True)
class Networks:
    """A run's roles and the checkpoints that they start from. It holds no weights.

    The first role is the main one: the policy, or what an algorithm trains in its place.
    """

    roles: Roles
    sources: dict[str, Pretrained]  # by the name of the base
    settings: ModelSettings
    keeps_head: bool = False  # if True, training continues from the head stored in the checkpoint
    initial_target: Callable[[Params], Params] | None = None  # trained -> the target networks
    export: Callable[["Networks", Params, Params, Destination], None] = export_policy
    vocabulary_heads: int = 1  # how many heads have an output per token id, for the memory estimate

    @classmethod
    def of_policy(cls, settings: ModelSettings, critic: CriticSettings | None = None) -> "Networks":
        """Returns a policy, its reference and any critic. Only configs and tokenizers are read."""
        source = settings.source()
        policy = settings.role(source)
        roles = Roles({"policy": policy, "reference": dataclasses.replace(policy, trains=False)})
        networks = cls(roles, {"base": source}, settings)
        if critic is None:
            return networks
        if critic.name:
            reward_model = _reward_model(critic.name, source)
            return networks.with_role("critic", settings.role(reward_model, "critic_base"), reward_model)
        networks = networks.with_value_head(shared=critic.trunk == "shared", zero=critic.zero_head)
        return dataclasses.replace(networks, keeps_head=source.has_value_head and not critic.new_head)

    @property
    def source(self) -> Pretrained:
        return self.sources["base"]

    @property
    def model(self) -> Model:
        """The main role's model."""
        return next(iter(self.roles.values())).model

    def describe_attention(self) -> str:
        """Names the main role's attention kernel, with the reason if no faster one can be used."""
        if self.settings.module:
            return "the module's own attention"
        kernel, reason = attention.choose(self.settings.attention, self.model.arch, self.model.dtype)
        return f"{kernel} attention" + (f" ({reason})" if reason else "")

    # Adding roles

    def with_role(self, name: str, role: Role, source: Pretrained | None = None) -> "Networks":
        """Adds or replaces a role. `source` is the checkpoint of its base, if that is a new one."""
        roles = dataclasses.replace(self.roles, by_name={**self.roles, name: role})
        sources = self.sources | ({role.base: source} if source else {})
        return dataclasses.replace(self, roles=roles, sources=sources)

    def with_value_head(self, *, shared: bool = True, zero: bool = False) -> "Networks":
        """Adds the role `critic`: a new head on the policy's hidden states, or on a copy of the policy."""
        policy = self.roles["policy"]
        critic = dataclasses.replace(
            policy,
            model=policy.model.with_head(Head()),
            trunk="policy" if shared else None,
            new_head=functools.partial(new_head, Head(), policy.model.arch.width, zero=zero),
        )
        return self.with_role("critic", critic)

    def with_frozen(self, role: str, name: object) -> "Networks":
        """Adds the checkpoint `name` as a frozen role, or as the reference. None changes nothing."""
        if name is None:
            return self
        if role != "reference" and role in (*self.roles, *self.sources, "critic", TARGET):
            raise UserError(f"A frozen role cannot be called {role!r}, a name that is taken.")
        source = Pretrained(str(name))
        if source.tokenizer.get_vocab() != self.source.tokenizer.get_vocab():
            raise UserError(f"The {role} {name} has another vocabulary than {self.source.name}.")
        model = Transformer(source.arch, self.model.dtype).fused(self.settings.attention)
        return self.with_role(role, Role(model, role), source)

    def with_logits_processor(self, make: Callable[[Params, bool], LogitsProcessor | None]) -> "Networks":
        """Samples with the processor that `make(trained, whether it is for training)` returns, if any."""
        return dataclasses.replace(self, roles=dataclasses.replace(self.roles, logits_processor=make))

    # Shapes

    def shapes(self) -> Params:
        return {name: source.shapes() for name, source in self.sources.items()}

    @functools.cached_property
    def trained_shapes(self) -> Params:
        return jax.eval_shape(self.initial, self.shapes(), jax.random.key(0))

    def loaded_shapes(self) -> Params:
        """Returns the bases' shapes: float32 for weights that train, and the compute type for the rest."""
        shapes = self.shapes()
        loaded = {name: jax.eval_shape(self.model.cast, base) for name, base in shapes.items()}
        for name, role in self.roles.items():
            untrained = _without(shapes[role.base], self.trained_shapes.get(name, {}))
            loaded[role.base] = overlay(loaded[role.base], _without(shapes[role.base], untrained))
        return loaded

    @functools.cached_property
    def processor_shapes(self) -> LogitsProcessor | None:
        """The logits processor of training rollouts, with shapes in place of arrays."""
        make = self.roles.logits_processor
        return make and jax.eval_shape(lambda trained: make(trained, True), self.trained_shapes)

    # Weights

    def load(self, seed: int) -> tuple[Params, Params, dict[str, str]]:
        """Returns the frozen base models, the initial weights that train, and the bases' fingerprints."""
        bases = self.bases()
        fingerprints = self.fingerprints(bases)
        trained = sharding.create(self.initial, bases, jax.random.key(seed))
        return self.frozen(bases, trained), trained, fingerprints

    def bases(self) -> Params:
        """Loads each checkpoint's weights, in the types of `loaded_shapes`."""
        bases = {name: self.sources[name].load(like) for name, like in self.loaded_shapes().items()}
        head = self.source.value_head() if self.keeps_head else None
        return bases | ({STORED_HEAD: head} if head else {})

    def fingerprints(self, bases: Params) -> dict[str, str]:
        """Hashes each base's weights, architecture and stop tokens, keyed by its field or role."""
        fields = {"base": "model.name", "critic_base": "critic.name", "reference": "reference.name"}
        return {
            fields.get(name, name): source.fingerprint(
                source.unrounded(bases[name]), [signature(source.arch), sorted(source.stop_tokens)]
            )
            for name, source in self.sources.items()
        }

    def initial(self, bases: Params, key: jax.Array) -> Params:
        """Returns the weights that train. They are copies, as the update donates them and the bases stay."""
        roles = {name: role for name, role in self.roles.items() if role.trains}
        *role_keys, head_key = jax.random.split(key, len(roles) + 1)
        trained = {}
        for (name, role), role_key in zip(roles.items(), role_keys, strict=True):
            base = bases[role.base]
            trained[name] = {} if role.trunk else self.settings.trained_part(role.model.arch, base, role_key)
            if role.new_head or "head" in base:
                stored = bases.get(STORED_HEAD) or base.get("head", {})
                trained[name]["head"] = overlay(role.new_head(head_key) if role.new_head else {}, stored)
                trained[name].pop("lm_head", None)
        if self.initial_target:
            trained[TARGET] = self.initial_target(trained)
        return jax.tree.map(jnp.copy, trained)

    def frozen(self, bases: Params, trained: Params) -> Params:
        """Returns the bases in the compute type. A separate critic's base drops the leaves that it trains."""
        if "critic_base" in bases:
            bases = bases | {"critic_base": _without(bases["critic_base"], trained["critic"])}
        return {name: self.model.cast(bases[name]) for name in self.sources}

    def shifted(self, trained: Params, offset: float | None) -> Params:
        """Adds the result of the algorithm's `offset` to the output bias of the main role's head."""
        if offset is None:
            return trained
        role = next(iter(self.roles))
        bias = trained[role]["head"]["score"]["bias"] + offset
        return overlay(trained, {role: {"head": {"score": {"bias": bias}}}})

    # Exports

    def unrounded(self, frozen: Params) -> Params:
        """Returns the bases as they were stored, since those in a 16-bit compute type have been rounded."""
        return {name: source.unrounded(frozen[name]) for name, source in self.sources.items()}

    def as_exported(self, frozen: Params, trained: Params, dtype: str) -> tuple[Params, Params]:
        """Returns the weights that an export in `dtype` holds: LoRA is merged, and then all is rounded.

        A critic that is only a head stays as it is, since it goes into the side file in float32.
        """
        stored, frozen, trained = self.unrounded(frozen), dict(frozen), dict(trained)
        scale, target_paths = self.settings.lora_scale, flatten_dict(trained.get(TARGET, {})).keys()
        for name, role in self.roles.items():
            if name in trained and not role.trunk:
                # A lagged copy of the role is merged too, or its LoRA would be added to the role's own.
                if target_paths and target_paths == flatten_dict(trained[name]).keys():
                    trained[TARGET] = rounded_overlay(stored[role.base], trained[TARGET], scale, dtype)
                part = with_moments_folded(trained[name])
                trained[name] = rounded_overlay(stored[role.base], part, scale, dtype)
                # The reference keeps the unrounded originals of the weights that training changed.
                untouched = _without(frozen[role.base], trained[name])
                frozen[role.base] = overlay(frozen[role.base], rounded(untouched, dtype))
        return frozen, trained

    def write(self, source: Pretrained, params: Params, to: Destination, **options: Any) -> None:
        """Writes a checkpoint in the format of `source`. `options` are those of `hf.export.export`."""
        options |= {"lora_scale": self.settings.lora_scale, "provenance": to.provenance}
        if isinstance(source, FlaxSource):
            notices = source.export(params, to.folder, to.provenance)
        else:
            notices = export_model(source, params, to.folder, dtype=to.dtype, **options)
        to.say(" ".join([f"Exported {to.folder}.", *notices]))

    def write_lora(self, role: str, trained: Params, to: Destination, **options: Any) -> None:
        """Writes a role's LoRA factors, if it has any, for PEFT, beside the export in `to`."""
        if self.settings.lora_rank and (self.source.adapter or self.settings.added_tokens):
            to.say("There are no PEFT files, as their base has added tokens or is an adapter.")
        elif self.settings.lora_rank:
            folder, arch = to.beside("adapter").folder, self.roles[role].model.arch
            options |= {"lora_scale": self.settings.lora_scale, "provenance": to.provenance}
            notices = export_peft(self.source, trained[role], folder, arch=arch, **options)
            to.say(" ".join([f"Exported {folder}.", *notices]))


def new_head(
    head: Head, width: int, key: jax.Array, *, zero: bool = False, standardize: bool = False
) -> Params:
    """Returns a head's initial weights. `zero` makes its output 0, and `standardize` adds unit moments.

    The moments are a mean and a std per feature, by which the head standardises its input. In a pretrained
    model, a few features are often far larger than the rest, and would otherwise dominate a short run.
    """
    params = dict(HeadLayer(head).init(key, jnp.zeros(width))["params"])
    if zero:
        params["score"] = jax.tree.map(jnp.zeros_like, params["score"])
    return params | ({"input": {"mean": jnp.zeros(width), "std": jnp.ones(width)}} if standardize else {})


def with_moments_folded(params: Params) -> Params:
    """Folds the standardisation of a head's input into its first layer. The outputs stay the same."""
    head = dict(params.get("head", {}))
    if not (moments := head.pop("input", None)):
        return params
    first = "pool" if "pool" in head else "score"
    weight = head[first]["weight"] / moments["std"]
    layer = {"weight": weight, "bias": head[first]["bias"] - (weight * moments["mean"]).sum(-1)}
    return params | {"head": head | {first: layer}}


def _without(tree: Params, other: Params) -> Params:
    """Returns `tree` without the leaves that `other` has. Nested dicts stay, even if they are empty."""
    return {
        name: _without(part, other.get(name, {})) if isinstance(part, dict) else part
        for name, part in tree.items()
        if isinstance(part, dict) or name not in other
    }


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
