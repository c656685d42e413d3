"""`from_flax` makes a policy of a user's NNX or Linen module.

`FlaxModule` holds the module and its initial weights. `FlaxModel` gives the module the interface that
training and sampling use, and `FlaxSource` lets the module stand in for a checkpoint.

The parameter tree is `{"module": {name: {axes: array}}}`, where `name` is the array's dotted path in the
user's tree, and `axes` says how the array is sharded. This nesting keeps the user's parameter names from
being mistaken for names that the library gives a meaning to.
"""

import bisect
import copy
import dataclasses
import functools
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.experimental import checkify

from rlhf_jax import hooks
from rlhf_jax.arrays.backlog import Backlog, Chunk
from rlhf_jax.arrays.batch import FrozenActivations, Sequences, pad
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.errors import UserError
from rlhf_jax.hf import export, storage, weights
from rlhf_jax.hf.export import Provenance
from rlhf_jax.hf.family import Config
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Architecture, Head, Params
from rlhf_jax.models.attention import PLAIN
from rlhf_jax.models.attention.plain import AttentionMetadata, positions_of
from rlhf_jax.models.cache import Cache
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding

if TYPE_CHECKING:
    # NNX is imported only for an NNX module, since it fails to import with some versions of JAX.
    from flax import nnx
    from transformers import PreTrainedTokenizerBase

Tree = Any  # any pytree of arrays
Rules = Mapping[str, Sequence[str | None]]

PROBE = 8  # tokens in each test sequence that `from_flax` runs to check a module
LONGEST_PROBE = 4096  # the longest sequence that is tried when searching for a module's context limit
SMALLEST_SHARDED = 1024  # by default, a matrix with fewer elements is replicated instead of sharded
CRITIC_LOGITS = 512  # the most logits that a value head takes as input if the module returns no hidden states


def from_flax(
    module: "nnx.Module | nn.Module",
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike",
    params: Tree = None,
    *,
    max_length: int | None = None,
    cache: bool = False,
    sharding_rules: Rules | None = None,
) -> "FlaxModule":
    """Checks a Flax module, and wraps it as a policy for `train(config, model=...)`, without modifying it.

    Args:
        module: Maps right-padded tokens [B, T] to causal logits [B, T, V], or to `(logits, hidden)` if a
            critic is to read the hidden states [B, T, D].
        tokenizer: A Transformers tokenizer with an EOS token, or the name of a model that has one.
        params: The parameters of a Linen module, with or without the outer key "params".
        max_length: The most tokens that the module can read. By default it is found by trial.
        cache: Whether to sample with the module's methods `init_cache(batch, length) -> cache` and
            `decode(tokens [B], positions [B], cache) -> (outputs, cache)`. The outputs are the module's,
            without the axis T. Each array of the cache starts with the axis B.
        sharding_rules: Maps regular expressions to "fsdp", "tensor" or None for each axis of an array. The
            first that matches the array's dotted path applies.
    """
    wrapped = FlaxModule(module, _tokenizer_of(tokenizer), params, cache, sharding_rules or {})
    # With a zero-initialised output layer, all logits are equal and even a broken module passes the checks.
    # So the checks run with noise in place of every all-zero array.
    noise = np.random.default_rng(0).standard_normal
    probe = jax.tree.map(lambda x: x if x.any() else noise(x.shape, np.float32) / 50, wrapped.params)
    with jax.default_matmul_precision("highest"):
        wrapped.arch = _checked_architecture(wrapped, jax.device_put(probe), max_length)
    return wrapped


class FlaxModule:
    """A user's module with its tokenizer, and a float32 copy of its weights on the host."""

    arch: Architecture  # set by `from_flax`, which has to run the module to find it
    half_precision: bool  # whether the module computes anything in a 16-bit dtype; set by `from_flax`
    parts: "list[nnx.Module | nn.Module]"  # the user's module and, for NNX, all its submodules
    _graph: "nnx.GraphDef | nn.Module"
    _other_state: Tree  # NNX's variables that are not parameters, such as random keys

    def __init__(
        self,
        module: "nnx.Module | nn.Module",
        tokenizer: "PreTrainedTokenizerBase",
        params: Tree,
        has_cache: bool,
        rules: Rules,
    ) -> None:
        self.name, self.tokenizer, self.has_cache = type(module).__name__, tokenizer, has_cache
        nnx = sys.modules.get("flax.nnx")  # whoever made an NNX module has imported it
        if nnx and isinstance(module, nnx.Module) and params is None:
            module = nnx.clone(module)
            module.eval()  # dropout would make the same response's log-probs differ between passes
            self.parts = [part for _, part in nnx.iter_modules(module)]
            self._graph = nnx.graphdef(module)
            params, self._other_state = nnx.state(module, nnx.Param), nnx.state(module, nnx.Not(nnx.Param))
        elif isinstance(module, nn.Module) and isinstance(params, Mapping):
            self.parts, self._graph, self._other_state = [module], module, {}
        else:
            raise UserError(
                "from_flax takes an NNX module without `params`, or a Linen module with the `params` that "
                f"its `init` returns. It got a {self.name} {'without' if params is None else 'with'} them."
            )
        has_collections = isinstance(module, nn.Module) and "params" in params
        leaves, self._structure = jax.tree.flatten_with_path(params)
        self._leaves = {_dotted(path): x for path, x in leaves}
        trained = {
            name: storage.to_host(x).copy()
            for name, x in self._leaves.items()
            if _is_float_array(x) and (name.startswith("params.") or not has_collections)
        }
        if not trained:
            raise UserError(f"{self.name} has no floating-point parameters to train.")
        _check_rules(rules, trained)
        self.params = {"module": {name: _stored(name, x, rules) for name, x in trained.items()}}
        for name, array in trained.items():  # keep only shapes, so that the original arrays can be freed
            self._leaves[name] = jax.ShapeDtypeStruct(array.shape, self._leaves[name].dtype)

    def arrays(self, params: Params) -> dict[str, jax.Array]:
        """Returns the trainable weights, keyed by dotted path, in their original shapes and dtypes."""
        arrays = {}
        for name, stored in params["module"].items():
            [array], like = stored.values(), self._leaves[name]
            arrays[name] = array.reshape(like.shape).astype(like.dtype)
        return arrays

    def users_tree(self, params: Params) -> Tree:
        """Returns the weights in the user's original pytree structure, for `nnx.update` or `module.apply`."""
        return jax.tree.unflatten(self._structure, (self._leaves | self.arrays(params)).values())

    def call(self, params: Params, method: str, *args: Any) -> Any:
        """Runs one of the module's methods with the weights `params`."""
        tree = self.users_tree(params)
        if not isinstance(self._graph, nn.Module):
            from flax import nnx

            return getattr(nnx.merge(self._graph, tree, self._other_state, copy=True), method)(*args)
        # Unwrap `nn.Partitioned` parameters. Their axis names belong to the user's own device mesh, and Linen
        # would fail to find those names in this library's mesh.
        tree = jax.tree.map(lambda x: x.value if _is_boxed(x) else x, tree, is_leaf=_is_boxed)
        return self._graph.apply(tree if "params" in tree else {"params": tree}, *args, method=method)

    def outputs(self, params: Params, tokens: jax.Array) -> list[jax.Array]:
        """Runs the module on tokens [B, T]. Returns `[logits]` or `[logits, hidden_states]`."""
        return _as_list(self.call(params, "__call__", tokens))

    def fingerprint(self, params: Params, more: object) -> str:
        """Hashes the module's weights and their names, its non-trainable state, and its attributes."""
        leaves = jax.tree.leaves((self._leaves, self._other_state))
        constants = [storage.to_host(x) for x in leaves if _is_float_array(x)]
        shapes = {path: x.shape for path, x in flatten_dict(params, sep="/").items()}
        attributes = [_attributes(part) for part in self.parts if type(part) in self.classes]
        return weights.fingerprint({"trained": params, "constants": constants}, [shapes, attributes, more])

    @functools.cached_property
    def classes(self) -> list[type]:
        """The classes of the user's module and its submodules, except those defined by Flax."""
        classes = dict.fromkeys(map(type, self.parts))
        return [cls for cls in classes if not cls.__module__.startswith("flax.")]


@dataclass(frozen=True)
class FlaxModel:
    """Gives a user's module the `Model` interface.

    The interface derives logits from hidden states, but a user's module computes its logits itself. So here a
    "hidden state" is the V logits, concatenated with the module's real hidden state if it returns one.
    """

    module: FlaxModule
    arch: Architecture
    dtype: ClassVar[jnp.dtype] = jnp.dtype("float32")
    remat: ClassVar[bool] = False
    attention: ClassVar[str] = PLAIN

    def with_head(self, head: Head) -> Self:
        return dataclasses.replace(self, arch=dataclasses.replace(self.arch, head=head))

    def cast(self, params: Params) -> Params:
        return params

    def check_length(self, prompt: int, response: int = 0) -> None:
        Transformer(self.arch).check_length(prompt, response)

    def typed(self, s: Sequences) -> Sequences:
        return s

    # Forward passes over whole sequences

    def frozen_activations(
        self, params: Params, sequences: Sequences, depth: int = 0, start: FrozenActivations | None = None
    ) -> FrozenActivations:
        raise UserError(f"{self.module.name} is a Flax module, so it has no blocks to freeze.")

    def hidden_and_routed(
        self, params: Params, sequences: Sequences, frozen: FrozenActivations | None = None
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        shape = sequences.response.shape
        return self._at_slots(params, sequences, jnp.broadcast_to(jnp.arange(shape[-1]), shape)), ()

    def last_state(self, params: Params, sequences: Sequences) -> jax.Array:
        return self._at_slots(params, sequences, sequences.response_mask.sum(-1, keepdims=True))[:, :, 0]

    def _at_slots(self, params: Params, s: Sequences, slots: jax.Array) -> jax.Array:
        """Returns the module's outputs that predict the response tokens at the indices `slots` [B, G, K].

        The output that predicts `response[t]` is t positions after the prompt's last token.
        """
        if not s.rows_fit:
            self.check_length(s.prompt.shape[-1], s.response.shape[-1])
        rows = _right_padded(s.prompt, s.prompt_mask, select(s.response_mask, s.response))
        positions = s.prompt_mask.sum(-1)[:, None, None] - 1 + slots
        inputs = _merge_groups((rows[..., : self.arch.max_positions], positions))
        return self._at_positions(params, *inputs).reshape(*slots.shape, -1)

    def _at_positions(self, params: Params, rows: jax.Array, positions: jax.Array) -> jax.Array:
        """Runs the module on [N, T] rows, and returns its outputs at `positions` [N, K]."""
        outputs = self.module.outputs(params, sharding.constrain_rows(rows))
        chosen = [jnp.take_along_axis(x, positions[..., None], axis=1, mode="clip") for x in outputs]
        return sharding.constrain_rows(jnp.concatenate(chosen, -1, dtype=self.dtype))

    # Logits and the value head

    def vocabulary(self, params: Params) -> Params:
        return {}

    def project(self, vocabulary: Params, hidden: jax.Array) -> jax.Array:
        return hidden[..., : self.arch.vocab_size]

    def logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        return self.project({}, hidden)

    def head(self, params: Params, hidden: jax.Array) -> jax.Array:
        """Applies the value head to the module's hidden states.

        If the module returns no hidden states, the head reads an evenly spaced subset of the logits, which
        are a linear function of the hidden state.
        """
        logits, features = jnp.split(hidden, [self.arch.vocab_size], -1)
        if not features.shape[-1]:
            logits = logits[..., :: self.arch.vocab_size // self.arch.width][..., : self.arch.width]
            gaps = logits - logits.max(-1, keepdims=True)
            # Clip at -30, or a banned token's huge negative logit would dominate the value head's input.
            features = jax.nn.standardize(jnp.maximum(gaps, -30))
        return Transformer(self.arch).head(params, features)

    # Decoding. Each response keeps its own copy of the module's KV cache. For a module without a cache, each
    # response keeps its tokens so far instead, and the module rereads them at every step.

    def for_decoding(self) -> Self:
        return self

    def for_padded_prompts(self) -> Self:
        return self

    def decoding_weights(self, params: Params, *, merge: bool, join: bool) -> Params:
        return params

    def prefill(
        self,
        params: Params,
        prompt: jax.Array,
        mask: jax.Array,
        group: int,
        slots: int,
        types: jax.Array | None = None,
        rows: int | None = None,
    ) -> tuple[Cache, jax.Array]:
        batch, width = prompt.shape
        length = min(width + slots, self.arch.max_positions or width + slots)
        positions = jnp.maximum(positions_of(mask), 0)

        def read_token(column: jax.Array, cache: Tree) -> Tree:
            tokens, places, is_real = (x[:, column] for x in (select(mask, prompt), positions, mask))
            return _where(is_real, self._step(params, tokens, places, cache)[1], cache)

        if self.module.has_cache:
            cache = sharding.constrain_rows(self.module.call(params, "init_cache", batch, length))
            cache = jax.lax.fori_loop(mask.any(0).argmax(), width - 1, read_token, cache)
        else:
            cache = _right_padded(prompt, mask, jnp.zeros((batch, 1, slots), prompt.dtype))[:, 0, :length]
        caches, first = jax.tree.map(lambda x: x[:, None].repeat(group, 1), (cache, prompt[:, -1]))
        starts = positions[:, -1:]
        return Cache([], [sharding.constrain_rows(caches)], AttentionMetadata(starts, starts)), first

    def read(self, params: Params, cache: Cache, backlog: Backlog) -> tuple[Cache, jax.Array]:
        starts, [caches] = cache.metadata.query_positions, cache.responses
        if not self.module.has_cache:
            slots = jnp.arange(caches.shape[-1]) - starts[..., None]
            is_new = (backlog.start[..., None] <= slots) & (slots < backlog.end[..., None])
            tokens = jnp.take_along_axis(backlog.tokens, slots, 2, mode="clip")
            return cache.replace(responses=[jnp.where(is_new, tokens, caches)]), backlog.end

        def read_token(rows: Tree, chunk: Chunk) -> Tree:
            positions = chunk.take_prompts(starts[:, 0]) + chunk.start
            _, rows = self._step(params, chunk.tokens[:, 0], positions, _merge_groups(rows))
            return jax.tree.map(lambda x: x[:, None], rows)

        # The module decodes one token at a time, and every response has its own row of the cache.
        caches, start = backlog._replace(slot_table=None).read(read_token, caches, size=1)
        return cache.replace(responses=[caches]), start

    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, batch: DecodeBatch, types: jax.Array | None
    ) -> tuple[jax.Array, Cache]:
        positions = cache.metadata.query_positions + batch.slots
        inputs = batch.computed.take((tokens, positions, cache.responses[0]))
        outputs = self._step(params, *_merge_groups(inputs))
        hidden, caches = jax.tree.map(lambda x: x.reshape(*inputs[0].shape, *x.shape[1:]), outputs)
        caches = _where(batch.active, batch.computed.put(caches), cache.responses[0])
        return hidden, cache.replace(responses=[caches])

    def _step(
        self, params: Params, tokens: jax.Array, positions: jax.Array, cache: Tree
    ) -> tuple[jax.Array, Tree]:
        """Runs one decoding step on `tokens` [N], one per sequence. Returns the outputs and the new cache."""
        if self.module.has_cache:
            outputs, cache = self.module.call(params, "decode", tokens, positions, cache)
            return jnp.concatenate(_as_list(outputs), -1, dtype=self.dtype), cache
        rows = jnp.where(jnp.arange(cache.shape[1]) == positions[:, None], tokens[:, None], cache)
        return self._at_positions(params, rows, positions[:, None])[:, 0], rows


@dataclass(kw_only=True)
class FlaxSource(Pretrained):
    """Makes a user's Flax module look like a Hugging Face checkpoint to the rest of the library."""

    module: FlaxModule

    def __post_init__(self) -> None:
        tokenizer = copy.deepcopy(self.module.tokenizer)  # copied, since a run may set its chat template
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        self._tokenizer_and_new_ids = tokenizer, range(0)
        self.arch, self._side, self.adapter = self.module.arch, {}, None
        self.config: Config = {"flax_module": self.name, "vocab_size": self.arch.vocab_size}

    def json(self, name: str) -> None:
        return None

    def shapes(self) -> Params:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.module.params)

    def load(self, like: Params | None = None) -> Params:
        return sharding.place(self.module.params)

    def fingerprint(self, params: Params, more: object = None) -> str:
        """Hashes the module and its stop tokens. The argument `more` is ignored."""
        return self.module.fingerprint(params, self.stop_tokens)

    def export(self, params: Params, folder: Path, provenance: Provenance | None) -> list[str]:
        """Writes the module's weights, the tokenizer and any value head. Returns notices for the user."""

        def lazy(arrays: Mapping[str, jax.Array]) -> dict[str, Lazy]:
            return {name: Lazy(x.shape, functools.partial(storage.to_host, x)) for name, x in arrays.items()}

        with storage.replacing(folder) as writer:
            writer.json("config.json", self.config)
            writer.json("generation_config.json", export.generation_config(self, provenance))
            writer.tensors("model.safetensors", lazy(self.module.arrays(params)))
            if "head" in params:
                writer.tensors(storage.SIDE_FILE, lazy(flatten_dict({"value_head": params["head"]}, sep="/")))
            if writer.active:
                export.save_tokenizer(self.tokenizer, writer.folder)
        return [f"model.safetensors holds the parameters of {self.name} by their dotted paths."]


# Helpers for token arrays and pytrees


def _right_padded(prompt: jax.Array, mask: jax.Array, responses: jax.Array) -> jax.Array:
    """Joins left-padded prompts [B, P] to responses [B, G, R], and moves the padding to the end."""
    prompts = select(mask, prompt)[:, None].repeat(responses.shape[1], 1)
    rows = jnp.concatenate([prompts, responses], -1)
    return jax.vmap(functools.partial(jnp.roll, axis=-1))(rows, mask.sum(-1) - mask.shape[-1])


def _merge_groups(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _where(mask: jax.Array, new: Tree, old: Tree) -> Tree:
    def choose(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, y)

    return jax.tree.map(choose, new, old)


def _as_list(outputs: Any) -> list[jax.Array]:
    return list(outputs) if isinstance(outputs, tuple | list) else [outputs]


def _is_float_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_boxed(leaf: object) -> bool:
    return isinstance(leaf, nn.Partitioned)


def _dotted(path: Sequence[Any]) -> str:
    """Returns an array's pytree path as a dotted name, without the `.value` that Flax's wrappers add."""
    keys = path[:-1] if path[-1] == jax.tree_util.GetAttrKey("value") else path
    return sharding.path_name(keys).replace("/", ".")


def _stored(name: str, array: np.ndarray, rules: Rules) -> dict[str, np.ndarray]:
    """Returns `{key: array}`, where the key encodes the mesh axes that the array is sharded over."""
    axes = next((axes for pattern, axes in rules.items() if re.search(pattern, name)), None)
    # Biases and scales are flattened, because only 1-D arrays are exempt from weight decay.
    if name.endswith(("bias", "scale")):
        array, axes = array.ravel(), axes and axes[:1]
    if axes is None and array.ndim > 1 and array.size >= SMALLEST_SHARDED:
        most_divisible = max(range(array.ndim), key=lambda axis: math.gcd(array.shape[axis], 3 * 2**10))
        axes = [None] * most_divisible + ["fsdp"]
    return {sharding.key_for(axes or ()): array}


def _attributes(part: object) -> dict[str, str]:
    """Returns a module's settings (numbers, strings, functions, types), including nested dataclasses'."""
    attributes = {}
    for name, value in vars(part).items():
        if name.startswith("_") or name in ("name", "parent", "scope"):
            continue
        if isinstance(value, int | float | str | np.dtype) or hasattr(value, "__name__"):
            attributes[name] = str(getattr(value, "__name__", value))
        elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
            attributes[name] = str(_attributes(value))
    return attributes


# Checks of the arguments of `from_flax`


def _tokenizer_of(tokenizer: Any) -> "PreTrainedTokenizerBase":
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Pretrained(os.fspath(tokenizer)).tokenizer
    if getattr(tokenizer, "eos_token_id", None) is None:
        raise UserError(
            "from_flax needs a Transformers tokenizer with an EOS token, which ends each response. Set its "
            "`eos_token`, or make one with `PreTrainedTokenizerFast(tokenizer_object=..., eos_token=...)`."
        )
    return tokenizer


def _check_rules(rules: Rules, arrays: Mapping[str, np.ndarray]) -> None:
    for pattern, axes in rules.items():
        named = [axis for axis in axes if axis is not None]
        if not set(named) <= {"fsdp", "tensor"} or len(set(named)) < len(named):
            raise UserError(
                f"sharding_rules gives {pattern!r} the axes {axes!r}. Give a tuple of None, 'fsdp' and "
                "'tensor', with each name at most once."
            )
        if not any(re.search(pattern, name) for name in arrays):
            raise UserError(f"sharding_rules: {pattern!r} matches none of {weights.some(list(arrays))}.")


def _checked_architecture(module: FlaxModule, params: Params, max_length: int | None) -> Architecture:
    """Runs the module to find its sizes. Raises on faults that would silently corrupt training."""
    name = module.name
    ids = max(module.tokenizer.get_vocab().values()) + 1
    # Inputs to check that the module is causal: row t > 0 equals row 0 in only its first t tokens.
    row = np.linspace(0, ids - 1, PROBE, dtype=np.int32)
    shared = np.arange(PROBE) < np.arange(PROBE - 1)[:, None]
    shared[0] = True
    tokens = np.where(shared, row, (row + 1) % ids)

    run = jax.jit(hooks.guarded(module.outputs, f"{name}(tokens)"))
    traced = run.trace(params, tokens)
    shapes: list = [getattr(x, "shape", type(x).__name__) for x in traced.out_info]
    if len(shapes) not in (1, 2) or any(x[:-1] != tokens.shape for x in shapes):
        raise UserError(
            f"{name} returned {', '.join(map(str, shapes))} for tokens of shape {tokens.shape}. It must "
            "return logits [B, T, V], or logits and hidden states [B, T, D]."
        )
    if (size := shapes[0][-1]) < ids:
        order = " The logits must come before the hidden states." if len(shapes) == 2 else ""
        raise UserError(f"The tokenizer has ids up to {ids - 1}, but {name} gives only {size} logits.{order}")

    outputs = np.concatenate(run(params, tokens), -1, dtype=np.float32)
    if np.isnan(outputs).any():
        raise UserError(f"{name} returns NaN. Does its embedding table have a row for each of the {ids} ids?")
    module.half_precision = "f16" in str(traced.jaxpr)
    tolerance = 0.1 if module.half_precision else 1e-3

    def differs(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
        scale = outputs[np.abs(outputs) < 1e4].std()  # leaves out masked tokens' huge negative logits
        return not np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)

    if differs(outputs[shared], np.broadcast_to(outputs[0], outputs.shape)[shared], 1e-4):
        raise UserError(
            f"{name} is not causal: a later token changes an earlier output. Give its attention a causal "
            "mask, and turn off any dropout."
        )
    fewer = np.concatenate(run(params, tokens[:2, :-2]), -1, dtype=np.float32)
    if differs(fewer, outputs[:2, :-2], tolerance):
        raise UserError(
            f"The outputs of {name} depend on the other rows of the batch, or on the length of the padding. "
            "Each must depend only on the tokens up to its own."
        )
    arch = _architecture(module, shapes, _max_length(module, params, max_length))
    if module.has_cache:
        cached = _decoded(FlaxModel(module, arch), params, [tokens[0, :6], tokens[1, :3]])
        expected = outputs[[0, 1], [5, 2]]
        if cached.shape != expected.shape or differs(cached, expected, tolerance):
            raise UserError(
                f"{name}.decode disagrees with {name}(tokens). It must give the same logits, and any hidden "
                "states, with each row at its own position."
            )
    return arch


def _decoded(model: FlaxModel, params: Params, prompts: list) -> np.ndarray:
    """Returns the module's outputs at each prompt's last token, computed through its KV cache."""

    def decode(params: Params, prompt: jax.Array, mask: jax.Array) -> jax.Array:
        cache, first = model.prefill(params, prompt, mask, group=1, slots=1)
        return model.extend(params, cache, first, DecodeBatch.together(0, first.shape), None)[0][:, 0]

    run = jax.jit(hooks.guarded(decode, f"The cache of {model.module.name}"))
    return np.asarray(run(params, *pad(prompts, left=True)))


def _max_length(module: FlaxModule, params: Params, given: int | None) -> int | None:
    """Finds the longest sequence that the module accepts without an error or an out-of-range index.

    JAX silently clamps out-of-range indices, so a position-embedding table that is too short raises nothing.
    """

    @functools.cache
    def fails(length: int) -> bool:
        checked = checkify.checkify(module.outputs, checkify.index_checks)
        # The jitted function returns only checkify's error, so XLA skips computing the module's outputs.
        try:
            error = jax.jit(lambda params: checked(params, jnp.zeros((1, length), jnp.int32))[0])(params)
        except Exception:  # a module may raise any exception for a sequence that is too long
            return True
        return error.get() is not None

    longest = min(given or LONGEST_PROBE, LONGEST_PROBE)
    # No context limit can be inferred if the module accepts the longest input, or rejects even a short one.
    if not fails(longest) or fails(PROBE):
        return given
    # The context limit usually equals a dimension of a weight, such as the position table, so the search
    # tries the weights' dimensions first.
    sizes = {size + extra for x in jax.tree.leaves(params) for size in x.shape for extra in (0, 1)}
    lengths = [PROBE, *sorted(x for x in sizes if PROBE < x < longest), longest]
    first = bisect.bisect(lengths, False, key=fails)
    limit = bisect.bisect(range(longest), False, lengths[first - 1], lengths[first], key=fails) - 1
    if given:
        raise UserError(f"max_length is {given}, but {module.name} cannot read more than {limit} tokens.")
    return limit


def _architecture(module: FlaxModule, shapes: list[tuple[int, ...]], max_length: int | None) -> Architecture:
    """Returns a Flax module's `Architecture`. Only `vocab_size`, `width` and `max_positions` are exact."""
    size = shapes[0][-1]
    matrices = [math.isqrt(x.size) for x in jax.tree.leaves(module.params) if x.ndim > 1]
    activations = sum(matrices) // 2
    return Architecture(
        vocab_size=size,
        width=shapes[1][-1] if len(shapes) == 2 else min(size, CRITIC_LOGITS),
        layers=1,
        heads=len(matrices),
        kv_heads=1,
        # The memory estimate derives decoding memory per token from `head_dim`. A module without a KV cache
        # computes all positions' logits at every step, so the vocabulary size is used instead.
        head_dim=activations if module.has_cache else size,
        mlp_width=size + activations,
        max_positions=max_length,
    )
