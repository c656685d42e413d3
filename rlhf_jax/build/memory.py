"""Estimates a run's memory on one device of the current mesh, from shapes alone. The mesh may be abstract.

State and cache are exact. Activations come from the formulas below, because the CPU compiler's temporaries
are no guide to an accelerator's. They assume that no row has padding to leave out.
"""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

from rlhf_jax import sharding
from rlhf_jax.build.recipe import Recipe
from rlhf_jax.config.checks import section
from rlhf_jax.models.kernels import PLAIN
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.roles import TARGET
from rlhf_jax.sequences import group_pieces
from rlhf_jax.training.update import init_state, learned

HEADROOM = 0.8  # the share of a device that an estimate may fill
CPU_MICROBATCH = 16  # a larger one is no faster there

log = logging.getLogger("rlhf_jax")


class Phase(NamedTuple):
    """Bytes on one device."""

    state: int  # all of `Memory.roles`, which stay through every phase
    cache: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)


@dataclass
class Memory:
    recipe: Recipe
    hosts: int = 1  # each holds the reward models once
    fused: bool = False  # assume a fused kernel, whatever this machine has

    def __post_init__(self) -> None:
        config, data, networks = self.recipe.config, self.recipe.data.get("train"), self.recipe.networks
        trained = jax.eval_shape(networks.initial, networks.shapes(), jax.random.key(0))
        self.state = jax.eval_shape(
            functools.partial(init_state, self.recipe.method, self.recipe.optimizer), trained
        )
        self.frozen = jax.eval_shape(networks.frozen, networks.shapes(), trained)
        functions: list[Any] = [reward.fn for reward in self.recipe.rewards]
        self.judges = [
            (x, jax.eval_shape(x.model.cast, x.source.shapes()))
            for x in functions
            if isinstance(x, ModelReward)
        ]
        self.model = networks.model
        self.prompt = data.width if data else config.data.max_prompt_length
        self.response = data.response_width if data else config.data.max_completion_length
        self.group = 2 if self.recipe.kind == "pairs" else 1
        if self.recipe.online:
            self.group = config.generation.responses_per_prompt
            self.response = config.generation.max_new_tokens
        self.on_device = math.ceil(config.train.batch_size * self.group / sharding.axis_size(sharding.ROWS))

    @functools.cached_property
    def roles(self) -> dict[str, int]:
        """What stays on a device for the whole run."""
        state, names = self.state, {"base": "frozen base and reference", "critic_base": "frozen critic base"}
        found = {f"{name} weights": sharding.device_bytes(tree) for name, tree in state.trained.items()}
        found["optimizer"] = sharding.device_bytes(state.opt_state)
        found |= {names[name]: sharding.device_bytes(tree) for name, tree in self.frozen.items()}
        found["method's own state"] = sharding.device_bytes(state.replace(trained=None, opt_state=None))
        mesh = jax.sharding.get_abstract_mesh()
        with sharding.imagined(mesh.axis_sizes if self.hosts == 1 else (1, mesh.size // self.hosts, 1)):
            return found | {"reward models": sharding.device_bytes([tree for _, tree in self.judges])}

    def phases(self, microbatch_size: int) -> dict[str, Phase]:
        resident, length = sum(self.roles.values()), self.prompt + self.response
        rows, found = min(self.recipe.config.train.rollout_microbatch_size, self.on_device), {}
        one_pass = self._gathered(self.frozen["base"]) + self._block(self.model, self._tokens(rows), length)
        if self.recipe.online:
            found["sample"] = Phase(resident, self._cache(rows), one_pass + self._cast("policy"))
        found["measure"] = Phase(resident, 0, one_pass + self._logits(rows) + self._stems())
        if self.judges:
            longest = 3 * length // 2  # texts are padded to the next bucket of lengths
            needs = (
                self._gathered(tree) + self._block(x.model, x.rows * longest, longest)
                for x, tree in self.judges
            )
            found["reward"] = Phase(resident, 0, max(needs) + self._stems())
        return found | {"update": self.update(microbatch_size)}

    @property
    def minibatch(self) -> int:
        """Responses a device."""
        config = self.recipe.config
        return math.ceil(self.on_device / config.get(section(config), {}).get("minibatches", 1))

    def update(self, microbatch_size: int) -> Phase:
        rows, roles = min(microbatch_size, self.minibatch), self.recipe.networks.roles
        tokens, length, weights = self._tokens(rows), self.prompt + self.response, learned(self.state.trained)
        total = 2 * self._block(self.model, tokens, length)  # one block is live, with its gradients
        total += 2 * self._gathered(self.frozen["base"]) + self._stems()
        total += self._logits(rows) * (1 + len(self.state.trained.get(TARGET, ())))  # and each Q head's
        for name, role in ((name, roles[name]) for name in weights if not roles[name].trunk):
            arch = role.model.arch
            blocks = arch.layers - (role.depth or 0)
            blocks += arch.encoder.layers if arch.encoder and role.depth is None else 0
            inputs = tokens * arch.width * jnp.dtype(role.model.dtype).itemsize  # all that remat keeps
            total += self._cast(name) + blocks * (
                inputs if role.model.remat else self._block(role.model, tokens, length)
            )
        gradients = 2 * sharding.device_bytes(weights)  # the running sum, and a microbatch's or Adam's change
        return Phase(sum(self.roles.values()), 0, total + gradients)

    def largest_microbatch(self, capacity: float) -> int | None:
        """The largest power of two that fits and has a use."""
        sizes = [2**n for n in range((self.minibatch - 1).bit_length() + 1)]
        return max((n for n in sizes if self.update(n).total <= HEADROOM * capacity), default=None)

    def _tokens(self, rows: int) -> int:
        return math.ceil(rows / self.group) * self.prompt + rows * self.response

    def _logits(self, rows: int) -> int:
        """The logits, the softmax and its gradient, for one chunk."""
        tokens = min(rows * self.response, self.recipe.config.train.logits_chunk)
        return 3 * tokens * self.model.arch.vocab_size * 4 if self.model.arch.lm_head else 0

    def _block(self, model: Transformer, tokens: int, length: int) -> int:
        """Ten arrays of the model's width, two of the MLP's, and without a fused kernel float32 attention."""
        arch = model.arch
        fused = model.attention != PLAIN or (self.fused and arch.causal and not arch.encoder)
        widths = (10 * arch.width + 2 * arch.mlp_width) * jnp.dtype(model.dtype).itemsize
        return tokens * (widths if fused else widths + 8 * arch.heads * length)

    def _cast(self, role: str) -> int:
        """A copy of the trained weights in the compute type."""
        return 0 if self.model.dtype == jnp.float32 else sharding.device_bytes(self.state.trained[role]) // 2

    def _stems(self) -> int:
        bases = {
            role.base: role.model for role in self.recipe.networks.roles.values() if role.depth is not None
        }
        return self._tokens(self.on_device) * sum(
            x.arch.width * jnp.dtype(x.dtype).itemsize for x in bases.values()
        )

    def _gathered(self, params: Any) -> int:
        """Under fsdp, the two largest parts of a network, whole: the one in use and the one on its way."""
        sizes = sorted(
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(part)) for part in params.values()
        )
        return sum(sizes[-2:]) // sharding.axis_size("tensor") if sharding.axis_size("fsdp") > 1 else 0

    def _cache(self, rows: int) -> int:
        arch, config = self.model.arch, self.recipe.config
        limit, batch = config.train.rollout_microbatch_size, config.train.batch_size
        if (group := config.generation.beams) > 1:  # each beam has a cache, whatever number is kept
            prompts = min(limit // group, math.ceil(batch / sharding.axis_size(sharding.ROWS)))
        else:
            group = self.group // group_pieces(batch, self.group, limit)
            prompts = rows // group
        prompt = self.prompt if arch.encoder else self.prompt - 1  # a causal prompt's last token is slot 0
        slots = max(prompts, 1) * (prompt + group * self.response)
        tensor = sharding.axis_size("tensor")
        heads = arch.kv_heads // tensor if arch.kv_heads % tensor == 0 else arch.kv_heads
        size = 2 * arch.layers * slots * heads * arch.head_dim * jnp.dtype(self.model.dtype).itemsize
        if config.algorithm == "nlpo":  # the mask model's own, and the allowed sets
            size *= 2 if self.state.carry.lagged else 1
            size += self.on_device * self.response * arch.vocab_size // 8
        return size


def capacity() -> float:
    """The bytes that each of this machine's devices may use."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or psutil.virtual_memory().total / jax.local_device_count()


def fitting_microbatch(recipe: Recipe) -> int:
    if (size := Memory(recipe, jax.process_count()).largest_microbatch(capacity())) is None:
        log.warning(
            f"Even a microbatch of 1 may not fit in {capacity() / 1e9:.1f} GB a device. See --mode=plan."
        )
    return min(size or 1, CPU_MICROBATCH) if jax.default_backend() == "cpu" else size or 1
