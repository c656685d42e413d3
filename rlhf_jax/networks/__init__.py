"""`Networks` loads, initialises and exports a run's models, such as the policy, reference and critic."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhf_jax.core.images import ImageEmbedder
from rlhf_jax.core.roles import TARGET, Role, Roles
from rlhf_jax.errors import UserError
from rlhf_jax.flax_module.source import FlaxSource
from rlhf_jax.hf.export import export as export_model
from rlhf_jax.hf.peft_export import export_peft
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.architecture import Head, Params, signature
from rlhf_jax.models.layers import HeadLayer
from rlhf_jax.models.overlays import overlay, without
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.quantization import has_quantized, is_quantized
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.networks.export import Destination, export_policy, rounded, rounded_overlay, with_moments_folded
from rlhf_jax.networks.settings import CriticSettings, ModelSettings
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling.decode import LogitsProcessor
from rlhf_jax.status import status

# `Networks.bases` returns a checkpoint's saved value head under this key.
STORED_HEAD = "stored_head"


@dataclass(frozen=True)
class Networks:
    """A run's networks, called roles (policy, reference, critic, ...), and the checkpoints they start from.

    This object holds no weights. The first role is the main network being trained: the policy or, for
    example, a reward model.
    """

    roles: Roles
    sources: dict[str, Pretrained]  # the checkpoints, keyed by the name that `Role.base` refers to
    settings: ModelSettings
    keeps_head: bool = False  # if True, training continues from the head stored in the checkpoint
    # If False, the frozen weights leave out the initial values of the trained ones, as nothing reads them.
    keeps_initial_weights: bool = True
    # Maps the trainable weights to the initial weights of target networks, such as ILQL's target Q heads.
    initial_target: Callable[[Params], Params] | None = None
    export: Callable[["Networks", Params, Params, Destination], None] = export_policy
    vocabulary_heads: int = 1  # how many heads have an output per token id, for the memory estimate

    def __post_init__(self) -> None:
        policy, coef = self.roles.get("policy"), self.settings.router_aux_loss_coef
        if coef and not (policy and any(block.experts for block in policy.model.arch.blocks)):
            raise UserError("model.router_aux_loss_coef has no effect unless a policy with experts trains.")

    @classmethod
    def of_policy(cls, settings: ModelSettings, critic: CriticSettings | None = None) -> "Networks":
        """Describes a policy, its reference model and an optional critic, without loading any weights."""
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
        """The model of the main network being trained, usually the policy."""
        return next(iter(self.roles.values())).model

    @functools.cached_property
    def images(self) -> ImageEmbedder:
        """Prepares images once for all networks, which also share one tower unless it trains."""
        policy, *others = self.sources.values()
        assert policy.vision
        for source in others:
            if source.use != "lm":
                raise UserError(
                    f"A critic loaded from a reward model, here {source.name}, cannot read images."
                )
            if not source.vision:
                raise UserError(f"{source.name} has no vision tower, so it cannot read the prompts' images.")
            if source.vision.input_format != policy.vision.input_format:
                raise UserError(
                    f"{source.name} and {policy.name} differ in the size or normalisation of an image's "
                    "tiles, or in the tokens that a tile becomes, so they cannot read the same prompts."
                )
            if not source.with_tower and source.has_other_tower_than(policy):
                raise UserError(
                    f"{source.name} has other vision weights than {policy.name}, but a frozen tower is "
                    "shared by all networks. With model.train_vision, each runs its own."
                )
        return ImageEmbedder(policy, self.model.dtype)

    def describe_attention(self) -> str:
        """Returns the name of the attention kernel in use and, if it is a slow fallback, the reason why."""
        if self.settings.module:
            return "the module's own attention"
        kernel, reason = attention.choose(self.settings.attention, self.model.arch, self.model.dtype)
        return f"{kernel} attention" + (f" ({reason})" if reason else "")

    def describe_quantization(self) -> str:
        """Returns a clause such as " on frozen nf4 weights", or "" if no weights are quantised."""
        leaves = jax.tree.leaves(self.frozen_shapes, is_leaf=is_quantized)
        formats = sorted({leaf.format for leaf in leaves if is_quantized(leaf)})
        return f" on frozen {' and '.join(formats)} weights" if formats else ""

    # Adding networks

    def with_role(self, name: str, role: Role, source: Pretrained | None = None) -> "Networks":
        """Adds or replaces the network `name`. If it starts from a new checkpoint, pass that as `source`."""
        roles = dataclasses.replace(self.roles, by_name={**self.roles, name: role})
        sources = self.sources | ({role.base: source} if source else {})
        return dataclasses.replace(self, roles=roles, sources=sources)

    def with_value_head(self, *, shared: bool = True, zero: bool = False) -> "Networks":
        """Adds a critic: a new value head on the policy's hidden states, or on a copy of the policy."""
        policy = self.roles["policy"]
        critic = dataclasses.replace(
            policy,
            model=policy.model.with_head(Head()),
            trunk="policy" if shared else None,
            new_head=functools.partial(new_head, Head(), policy.model.arch.width, zero=zero),
        )
        return self.with_role("critic", critic)

    def with_frozen(self, role: str, name: object) -> "Networks":
        """Adds a frozen network called `role` from the checkpoint `name`. Does nothing if `name` is None."""
        if name is None:
            return self
        if role != "reference" and role in (*self.roles, *self.sources, "critic", TARGET):
            raise UserError(f"A frozen role cannot be called {role!r}, a name that is taken.")
        source = Pretrained(str(name), with_tower=self.settings.train_vision)
        if source.tokenizer.get_vocab() != self.source.tokenizer.get_vocab():
            raise UserError(f"The {role} {name} has another vocabulary than {self.source.name}.")
        model = Transformer(source.arch, source.compute_dtype(self.settings.dtype))
        model = source.model_with_tower(model.fused(self.settings.attention))
        return self.with_role(role, Role(model, role), source)

    def with_logits_processor(self, make: Callable[[Params, bool], LogitsProcessor | None]) -> "Networks":
        """Sets the sampler's logits processor. `make(trained_weights, is_training)` returns one, or None."""
        return dataclasses.replace(self, roles=dataclasses.replace(self.roles, logits_processor=make))

    # Shapes of the weights

    def shapes(self) -> Params:
        return {name: source.shapes() for name, source in self.sources.items()}

    @functools.cached_property
    def trained_shapes(self) -> Params:
        return jax.eval_shape(self.initial, self.shapes(), jax.random.key(0))

    @functools.cached_property
    def untrained_shapes(self) -> Params:
        """The shapes and types of each checkpoint if none of it trains: the compute dtype, or quantised."""
        return {
            name: source.frozen_shapes(self._model_of(name), self.settings.quantize)
            for name, source in self.sources.items()
        }

    def loaded_shapes(self) -> Params:
        """Returns the shapes and types in which to load each checkpoint. Trainable weights are float32."""
        shapes, loaded = self.shapes(), dict(self.untrained_shapes)
        for name, role in self.roles.items():
            untrained = without(shapes[role.base], self.trained_shapes.get(name, {}))
            loaded[role.base] = overlay(loaded[role.base], without(shapes[role.base], untrained))
        return loaded

    @functools.cached_property
    def frozen_shapes(self) -> Params:
        return self._without_unread(self.untrained_shapes)

    def _without_unread(self, bases: Params) -> Params:
        """Leaves out the initial values of trained weights, unless a reference model reads them."""
        unread = {"critic_base": self.trained_shapes.get("critic", {})}
        if not self.keeps_initial_weights:
            unread["base"] = self.trained_shapes[next(iter(self.roles))]
        return {name: without(bases[name], unread.get(name, {})) for name in self.sources}

    def _model_of(self, base: str) -> Model:
        return next(role.model for role in self.roles.values() if role.base == base)

    @functools.cached_property
    def processor_shapes(self) -> LogitsProcessor | None:
        """The logits processor used when sampling for training, with its arrays replaced by their shapes."""
        make = self.roles.logits_processor
        return make and jax.eval_shape(lambda trained: make(trained, True), self.trained_shapes)

    # Loading and initialising weights

    def load(self, seed: int) -> tuple[Params, Params, dict[str, str]]:
        """Returns the frozen weights, the initial trainable weights, and a hash of each checkpoint."""
        bases = self.bases()
        fingerprints = self.fingerprints(bases)
        trained = sharding.create(self.initial, bases, jax.random.key(seed))
        return self.frozen(bases), trained, fingerprints

    def bases(self) -> Params:
        """Loads each checkpoint's weights, in the dtypes that `loaded_shapes` gives."""
        bases = {name: self.sources[name].load(like) for name, like in self.loaded_shapes().items()}
        head = self.source.value_head() if self.keeps_head else None
        return bases | ({STORED_HEAD: head} if head else {})

    def fingerprints(self, bases: Params) -> dict[str, str]:
        """Hashes each checkpoint's weights, architecture and stop tokens.

        Each hash is keyed by the checkpoint's config field, such as "model.name", or by its network's name.
        """
        fields = {"base": "model.name", "critic_base": "critic.name", "reference": "reference.name"}
        return {
            fields.get(name, name): source.fingerprint(
                source.unrounded(bases[name]), [signature(source.arch), sorted(source.stop_tokens)]
            )
            for name, source in self.sources.items()
            if name in bases
        }

    def initial(self, bases: Params, key: jax.Array) -> Params:
        """Returns the initial trainable weights, given the checkpoints' weights `bases`.

        The arrays are copies, because the update step donates its buffers and `bases` must stay valid.
        """
        roles = {name: role for name, role in self.roles.items() if role.trains}
        *role_keys, head_key = jax.random.split(key, len(roles) + 1)
        trained = {}
        for (name, role), role_key in zip(roles.items(), role_keys, strict=True):
            base = bases[role.base]
            trained[name] = {} if role.trunk else self.settings.trained_part(role.model, base, role_key)
            if role.new_head or "head" in base:
                stored = bases.get(STORED_HEAD) or base.get("head", {})
                trained[name]["head"] = overlay(role.new_head(head_key) if role.new_head else {}, stored)
                trained[name].pop("lm_head", None)
        if "reference" in self.roles and self.roles["reference"].sync:
            trained["reference"] = trained["policy"]
        if self.initial_target:
            trained[TARGET] = self.initial_target(trained)
        return jax.tree.map(jnp.copy, trained)

    def frozen(self, bases: Params) -> Params:
        """Returns the frozen part of the checkpoints' weights `bases`, in the compute dtype or quantised."""
        frozen = {name: self._model_of(name).cast(x) for name, x in self._without_unread(bases).items()}
        # Matrices that train were loaded in float32, so a quantised reference model needs its own copy.
        wanted, trains = flatten_dict(self.frozen_shapes["base"]), flatten_dict(self.loaded_shapes()["base"])
        copies = {path: x for path, x in wanted.items() if is_quantized(x) and not is_quantized(trains[path])}
        if copies:
            frozen["base"] = overlay(frozen["base"], self.source.load(unflatten_dict(copies)))
        return frozen

    def with_initial_weights(self, frozen: Params, fingerprint: str) -> Params:
        """Adds what `keeps_initial_weights=False` left out, from the checkpoint with this `fingerprint`."""
        if not jax.tree.leaves(missing := without(self.untrained_shapes["base"], frozen["base"])):
            return frozen
        base = {"base": overlay(frozen["base"], self.source.load(missing))}
        if self.fingerprints(base)["model.name"] != fingerprint:
            raise UserError(f"{self.source.name} has changed since training, so it cannot be the reference.")
        return frozen | base

    def shifted(self, trained: Params, offset: float | None) -> Params:
        """Adds `offset` to the output bias of the trained model's head, e.g. to centre a reward model."""
        if offset is None:
            return trained
        role = next(iter(self.roles))
        bias = trained[role]["head"]["score"]["bias"] + offset
        return overlay(trained, {role: {"head": {"score": {"bias": bias}}}})

    # Exports

    def unrounded(self, frozen: Params) -> Params:
        """Returns the frozen weights to export. Those in 16 bits are reread from disk in full precision."""
        return {name: source.unrounded(frozen[name]) for name, source in self.sources.items()}

    def as_exported(self, frozen: Params, trained: Params, dtype: str) -> tuple[Params, Params]:
        """Returns the weights as an export would hold them: with LoRA merged, and then rounded to `dtype`.

        A value head on the policy's hidden states is not rounded, since it is exported separately in float32.
        """
        stored, frozen, trained = self.unrounded(frozen), dict(frozen), dict(trained)
        scale, target_paths = self.settings.lora_scale, flatten_dict(trained.get(TARGET, {})).keys()
        for name, role in self.roles.items():
            if name in trained and not role.trunk:
                # If the target network is a lagged copy of this network, merge the copy's LoRA factors too.
                # Left unmerged, they would be added to weights that already include a LoRA update.
                if target_paths and target_paths == flatten_dict(trained[name]).keys():
                    trained[TARGET] = rounded_overlay(stored[role.base], trained[TARGET], scale, dtype)
                part = with_moments_folded(trained[name])
                trained[name] = rounded_overlay(stored[role.base], part, scale, dtype)
                # `frozen` also holds the initial values of the trained weights. Do not round those values,
                # because only the reference model reads them.
                untouched = without(frozen[role.base], trained[name])
                frozen[role.base] = overlay(frozen[role.base], rounded(untouched, dtype))
        return frozen, trained

    def write(self, source: Pretrained, params: Params, to: Destination, **options: Any) -> None:
        """Saves `params` in the format of the checkpoint `source`. `options` go to `hf.export.export`."""
        options |= {"lora_scale": self.settings.lora_scale, "provenance": to.provenance}
        if isinstance(source, FlaxSource):
            notices = source.export(params, to.folder, to.provenance)
        else:
            with status(f"Exporting {to.folder}"):
                notices = export_model(source, params, to.folder, dtype=to.dtype, **options)
        to.say(" ".join([f"Exported {to.folder}.", *notices]))

    @property
    def has_peft_files(self) -> bool:
        """Whether PEFT can hold what is trained: LoRA alone, on a base that is not an adapter itself."""
        return bool(self.settings.lora_rank) and not (self.source.adapter or self.settings.added_tokens)

    def write_lora(self, role: str, trained: Params, to: Destination, **options: Any) -> None:
        """Writes any LoRA factors of the network `role` as a PEFT adapter, in a folder beside `to.folder`."""
        if self.settings.lora_rank and not self.has_peft_files:
            to.say("There are no PEFT files, as their base has added tokens or is an adapter.")
        elif self.settings.lora_rank:
            folder, arch = to.beside("adapter").folder, self.roles[role].model.arch
            options |= {"lora_scale": self.settings.lora_scale, "provenance": to.provenance}
            if has_quantized(self.untrained_shapes["base"]):
                options["quantized"] = self.settings.quantize
            notices = export_peft(self.source, trained[role], folder, arch=arch, **options)
            to.say(" ".join([f"Exported {folder}.", *notices]))


def new_head(
    head: Head, width: int, key: jax.Array, *, zero: bool = False, standardize: bool = False
) -> Params:
    """Returns a head's initial weights. With `zero`, the head's output starts at 0.

    With `standardize`, the head also holds a mean (initially 0) and a std (initially 1) per feature, with
    which it standardises its input. In a pretrained model, a few features are often far larger than the rest,
    and would otherwise dominate a short run.
    """
    params = dict(HeadLayer(head).init(key, jnp.zeros(width))["params"])
    if zero:
        params["score"] = jax.tree.map(jnp.zeros_like, params["score"])
    return params | ({"input": {"mean": jnp.zeros(width), "std": jnp.ones(width)}} if standardize else {})


def _reward_model(name: str, policy: Pretrained) -> Pretrained:
    source = Pretrained(name, "classifier", added_tokens=policy.added_tokens)
    if not source.arch.causal:
        raise UserError(
            f"critic.name: {name} is an encoder, which would see the future. Use a causal reward model."
        )
    if (head := source.arch.head) and head.outputs != 1:
        raise UserError(f"critic.name: {name} has {head.outputs} labels, but a reward model has one.")
    vocabulary, needed = source.tokenizer.get_vocab(), policy.tokenizer.get_vocab()
    if not needed.items() <= vocabulary.items():
        raise UserError(
            f"critic.name: {name} has another vocabulary than {policy.name}, so it cannot read the policy's "
            "tokens. It can still be the reward; unset critic.name."
        )
    return source
