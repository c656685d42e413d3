"""Estimates a run's memory per device from array shapes alone, and picks batch sizes that fit.

The figures for activations hold for the largest microbatch that the run compiles.
"""

import copy
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.arrays.batch import Experience, Sequences
from rlhf_jax.arrays.bins import Shape
from rlhf_jax.arrays.chunks import group_pieces
from rlhf_jax.arrays.microbatches import Microbatcher
from rlhf_jax.arrays.packing import chunk_count
from rlhf_jax.core.algorithm import Algorithm, Settings
from rlhf_jax.core.images import ImageEmbedder
from rlhf_jax.core.loop import TrainSettings
from rlhf_jax.core.trainer import RolloutSettings, Trainer
from rlhf_jax.core.update import AdamW, optimized
from rlhf_jax.data.datasets import Examples
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import EvaluationSettings
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.attention import PLAIN
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.quantization import Quantized, has_quantized, is_quantized
from rlhf_jax.models.stream import carried_widths
from rlhf_jax.networks import Networks
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.neural import ROWS, ModelReward
from rlhf_jax.sampling.rules import GenerationSettings
from rlhf_jax.sampling.sampler import Layout, queue_length
from rlhf_jax.tools import footprints
from rlhf_jax.tools.footprints import itemsize

HEADROOM = 0.8  # temporary arrays may fill this share of the memory left by the weights and optimizer
OVERESTIMATE = 3  # the largest factor by which temporary memory is assumed to be overestimated
CPU_MICROBATCH, CPU_ROLLOUT = 16, 64  # the largest batch sizes on a CPU, where larger ones are no faster
# The most response tokens in a microbatch on a CPU. Four responses are allowed however long they are.
CPU_TOKENS = 2048
FEWEST_ROWS = 8  # the decoding batch size that must fit in memory when choosing the sampler's weight layout

log = logging.getLogger("rlhf_jax")


class Hardware(NamedTuple):
    capacity: float  # the bytes that each device may use
    hosts: int = 1  # each host holds its own copy of the reward models

    @classmethod
    def here(cls) -> "Hardware":
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        capacity = limit or psutil.virtual_memory().total / jax.local_device_count()
        return cls(min(hosts.all_gather(capacity)), jax.process_count())


class StepShape(NamedTuple):
    """The shape of a step's batch."""

    prompts: int
    group: int  # responses per prompt
    prompt: int  # prompt length in tokens
    response: int  # response length in tokens


class Sizes(NamedTuple):
    """How many responses a device processes at once in each phase, and the weights' layout for sampling."""

    layout: Layout
    sample: int
    measure: int  # responses at once in a forward pass without gradients
    reward: list[int]  # responses at once in each reward model
    update: int


class Phase(NamedTuple):
    """The bytes that a phase of the run needs on one device."""

    state: int  # the weights and optimizer state, which stay on the device in every phase
    weights: int = 0  # temporary copies of the weights in another dtype or layout, and their gradients
    cache: int = 0
    activations: int = 0

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(kw_only=True)
class Memory:
    """Estimates the device memory of each phase of a run.

    In the methods, `limit` is the most responses of full length that a device processes at once.
    """

    algorithm: Algorithm
    settings: Settings  # the algorithm's own settings
    train: TrainSettings
    generation: GenerationSettings
    options: RolloutSettings
    evaluation: EvaluationSettings
    networks: Networks
    optimizer: AdamW
    reward_models: list[ModelReward]
    shape: StepShape
    hardware: Hardware
    columns: Sequence[str] = ()  # the numeric columns of the data
    images: ImageEmbedder | None = None  # the vision tower, if the data has images
    # The trainer is built from `sizes`, and then set here, since its microbatches may be smaller than those.
    trainer: Trainer = field(init=False)

    def __post_init__(self) -> None:
        self.model, self.trained = self.networks.model, self.networks.trained_shapes
        self.frozen, self.processor = self.networks.frozen_shapes, self.networks.processor_shapes
        self._copied: dict[Layout, int] = {}  # the bytes of the policy's copy for sampling

    @functools.cached_property
    def roles(self) -> dict[str, int]:
        """The bytes per device of each model's weights and of the optimizer state, by display name."""
        base = "frozen base" if "reference" in self.frozen else "frozen base and reference"
        names = {"base": base, "critic_base": "frozen critic base"}
        sizes = {f"{name} weights": sharding.device_bytes(tree) for name, tree in self.trained.items()}
        moments = jax.eval_shape(self.optimizer.transformation().init, optimized(self.trained))
        sizes["optimizer"] = sharding.device_bytes(moments)
        sizes |= {
            names.get(name, f"frozen {name}"): sharding.device_bytes(tree)
            for name, tree in self.frozen.items()
        }
        with self.on_one_host():
            sizes["vision tower"] = sharding.device_bytes(self.images and self.images.shapes)
            return sizes | {"reward models": sharding.device_bytes([x.shapes for x in self.reward_models])}

    @property
    def state(self) -> int:
        return sum(self.roles.values())

    @property
    def is_quantized(self) -> bool:
        """True if the policy has quantised matrices, which the sampler neither merges nor concatenates."""
        return has_quantized(self.networks.roles.params("policy", self.frozen, self.trained))

    def on_one_host(self) -> AbstractContextManager:
        """Returns a context manager that sets a one-host mesh, since reward models run on each host alone."""
        sizes, count = sharding.current_shape(), self.hardware.hosts
        return sharding.abstract_mesh(sizes if count == 1 else (1, math.prod(sizes) // count, 1))

    # Choosing batch sizes

    @functools.cached_property
    def sizes(self) -> Sizes:
        """Each phase's batch size: the user's setting, or else the largest useful power of two that fits."""
        rollout, most = (self.train.rollout_microbatch_size, CPU_ROLLOUT), self._most_responses
        reward = [
            self._largest(functools.partial(self.reward, x), 2 * most, x.has_fixed_rows and x.rows, ROWS)
            for x in self.reward_models
        ]
        cpu_rows = min(max(CPU_TOKENS // max(self.shape.response, 1), 4), CPU_MICROBATCH)
        update = self._largest(self.update, self._minibatch, self.train.microbatch_size, cpu_rows)
        return Sizes(*self.sampler_sizes, self._largest(self.measure, most, *rollout), reward, update)

    @functools.cached_property
    def sampler_sizes(self) -> tuple[Layout, int]:
        if not self.algorithm.generates:
            return Layout(), 1
        layout, given = self._layout(), self.train.rollout_microbatch_size
        phase = functools.partial(self.sample, layout)
        return layout, self._largest(phase, self._most_responses, given, CPU_ROLLOUT)

    def _layout(self) -> Layout:
        """Returns the fastest weight layout for sampling that fits in memory, or else the most compact."""
        count, merge = sharding.axis_size(sharding.AXES), not self.is_quantized
        # Concatenating weight matrices saves kernel launches, which helps only on accelerators.
        layouts = [Layout(1, merge=True, join=True)] if merge and sharding.platform() != "cpu" else []
        for tensor in (n for n in range(1, count + 1) if count % n == 0):
            layouts += [Layout(tensor, merge=merge), Layout(tensor)]
        rows = self.train.rollout_microbatch_size or FEWEST_ROWS
        return next((x for x in layouts if self.fits(self.sample(x, rows))), Layout())

    def _largest(self, phase: Callable[[int], Phase], needed: int, given: int | None, cpu_limit: int) -> int:
        on_cpu = sharding.platform() == "cpu"
        powers = [2**n for n in range((needed - 1).bit_length() + 1) if not on_cpu or 2**n <= cpu_limit]
        return given or max((n for n in powers if self.fits(phase(n))), default=1)

    def fits(self, phase: Phase) -> bool:
        return phase.state + (phase.total - phase.state) / HEADROOM <= self.hardware.capacity

    def overflows(self, *, trains: bool) -> bool:
        """Returns True if the run would not fit. Unless it `trains`, it has no optimizer and no update."""
        sizes = self.sizes
        phases = [self.measure(sizes.measure), *map(self.reward, self.reward_models, sizes.reward)]
        if self.algorithm.online or (self.algorithm.generates and not trains):
            phases.append(self.sample(sizes.layout, sizes.sample))
        if trains:
            phases.append(self.update(sizes.update))
        unused = 0 if trains else self.roles["optimizer"]
        return max(x.total for x in phases) - unused > self.hardware.capacity

    def warn_if_too_large(self) -> None:
        if (needed := max(x.total for x in self.phases().values())) > self.hardware.capacity:
            log.warning(
                f"This run needs about {needed / 1e9:.1f} GB per device, but may use "
                f"{self.hardware.capacity / 1e9:.1f} GB. --mode=plan shows what needs it."
            )

    def refuse_longest_row(self, examples: Examples, *, trained: bool) -> None:
        """Raises if a single row is so long that the run would need far more memory than a device has.

        A run that is only somewhat over the limit gets just a warning, as the estimate may be too high.
        """
        index = examples.index
        longest = int((index["prompt"] + index["response"]).argmax())
        prompt, response = int(index["prompt"][longest]), int(index["response"][longest])
        # A row that already has a response is pretraining text, for which no algorithm samples.
        online = self.algorithm.online and not response
        shortest = self._lower_bound(1, self.shape.response if online else 1, trained)
        needed = self._lower_bound(prompt, self.shape.response if online else response, trained)
        # Simulated CPU devices share the host's memory, and any of them may take all of it.
        capacity = self.hardware.capacity * (jax.local_device_count() if sharding.platform() == "cpu" else 1)
        if shortest <= capacity < needed:
            limit = "generation.max_new_tokens" if online else "data.max_completion_length"
            can_remat = trained and not (self.model.remat or self.networks.settings.module)
            remat = "set model.remat, " if can_remat else ""
            raise UserError(
                f"{examples[longest].where}: with its {prompt + response:,} tokens, this row needs at least "
                f"{needed / 1e9:,.1f} GB per device, but a device has {capacity / 1e9:,.1f} "
                f"GB. Shorten or remove the row, {remat}or have long rows cut with data.max_prompt_length "
                f"and {limit}. To try regardless of this estimate, set data.check_memory to false."
            )

    def _lower_bound(self, prompt: int, response: int, trained: bool) -> float:
        """Returns a lower bound on the memory needed for one row with these prompt and response lengths."""
        memory = copy.copy(self)
        memory.shape = self.shape._replace(prompt=prompt, response=response)
        phase = memory.update(1) if trained else memory.measure(1)
        return phase.state + (phase.total - phase.state) / OVERESTIMATE

    # Memory estimates for each phase of a run

    def phases(self) -> dict[str, Phase]:
        sizes, trained = self.sizes, sharding.device_bytes(self.trained)
        # While a resumed run loads its checkpoint, it also holds a copy of the initial trainable weights.
        # Before that, each frozen matrix is on the devices in float32 while it is quantised.
        quantized = footprints.quantized_sizes([self.frozen, *(x.shapes for x in self.reward_models)])
        phases = {"load": Phase(self.state, max(trained, 4 * max(quantized.values(), default=0)))}
        if self.algorithm.online:
            phases["sample"] = self.sample(sizes.layout, sizes.sample)
        microbatchers = self.trainer.microbatchers
        minibatch = self.shape.prompts // self.trainer.updates.minibatches
        phases["measure"] = self._measure(self._rows_in(microbatchers.forward, self.shape.prompts))
        if self.reward_models:
            phases["reward"] = max(map(self.reward, self.reward_models, sizes.reward), key=sum)
        phases["update"] = self._update(self._rows_in(microbatchers.update, minibatch))
        # An export gathers a sharded tensor and then transposes it, which takes two copies.
        copies = 1 if sharding.axis_size(sharding.AXES) == 1 else 2
        return phases | {"export": Phase(self.state, copies * 4 * math.prod(self.largest_tensor.shape))}

    @property
    def largest_tensor(self) -> jax.ShapeDtypeStruct | Quantized:
        """The largest array that an export reads from the devices. Each gets the whole of it in float32."""
        leaves = jax.tree.leaves((self.trained, self.frozen), is_leaf=is_quantized)
        exported = [x for x in leaves if is_quantized(x) or x.dtype == jnp.float32]  # others come from disk
        return max(exported, key=lambda x: math.prod(x.shape))

    def sample(self, layout: Layout, limit: int) -> Phase:
        model, arch, base = self.model, self.model.arch, self.frozen["base"]
        prompt, response = self.shape.prompt, self.generation.max_new_tokens
        (prompts, rows), tensor = self.decoded_together(layout, limit), layout.mesh_shape[-1]
        if layout not in self._copied:
            policy = self.networks.roles.params("policy", self.frozen, self.trained)
            self._copied[layout] = footprints.sampling_copy(model, layout, policy)
        copies = 1 + (self.processor.policy_copies if self.processor else 0)  # NLPO may run a second policy
        # A decoder-only model does not prefill the prompt's last token: the first decoding step reads it.
        cached = prompts * (prompt if arch.encoder else prompt - 1) + rows * response
        cache = copies * footprints.cache(model, prompts + rows, cached, tensor)
        if self.processor and self.processor.masks_tokens:
            cache += self._on_device * response * arch.vocab_size // 8
        with sharding.abstract_mesh(layout.mesh_shape):
            tokens = prompts * prompt
            prefill = self._block(model, tokens, prompt) + footprints.scratch(model, tokens)
            prefill = max(prefill, self._tower_block())
            weights = copies * self._copied[layout] + footprints.dequantized(model, base)
        step = rows * 4 * (4 * arch.vocab_size + 3 * arch.heads * (prompt + response))
        return Phase(self.state, weights, cache, max(prefill, step, footprints.gathered(base) // tensor))

    def decoded_together(self, layout: Layout, limit: int) -> tuple[int, int]:
        """Returns how many prompts and how many KV cache rows a device holds during decoding."""
        prompts, group, beams = self.shape.prompts, self.shape.group, self.generation.beams
        queued = queue_length(self.generation, limit, self.shape.prompt, group)
        with sharding.abstract_mesh(layout.mesh_shape):
            pieces = group_pieces(prompts, group, queued)
            prompts, group = (prompts, beams) if beams > 1 else (prompts * pieces, group // pieces)
            on_device = math.ceil(prompts / sharding.axis_size(sharding.ROWS))
        prompts = _per_chunk(on_device, max(queued // group, 1))
        return prompts, min(prompts * group, max(limit, beams))

    def measure(self, limit: int) -> Phase:
        return self._measure(self._microbatch(self._on_device, limit))

    def _measure(self, rows: int) -> Phase:
        tokens = self._tokens(rows)
        one_pass = max(self._block(x.model, tokens, self._length) for x in self.networks.roles.values())
        one_pass += footprints.scratch(self.model, tokens)
        one_pass = max(one_pass, self._tower_block())
        weights = max(map(self._layer_copies, self.frozen.values())) + self._cast()
        return Phase(self.state, weights, 0, one_pass + self._logits(rows) + 2 * self._batch())

    def reward(self, reward_model: ModelReward, limit: int) -> Phase:
        group, (prefix, suffix) = self.shape.group, reward_model.widths()
        rows = _per_chunk(self._on_device, limit)
        tokens = math.ceil(rows / group) * prefix + rows * suffix
        one_pass = self._block(reward_model.model, tokens, prefix + suffix)
        with self.on_one_host():
            return Phase(self.state, self._layer_copies(reward_model.shapes), 0, one_pass + self._batch())

    def update(self, limit: int) -> Phase:
        return self._update(self._microbatch(self._minibatch, limit))

    def _update(self, rows: int) -> Phase:
        roles, tokens, weights = self.networks.roles, self._tokens(rows), optimized(self.trained)
        heads, arch = self.networks.vocabulary_heads, self.model.arch
        # With data parallelism, each device accumulates its own copy of the LM head's gradient.
        table = 4 * arch.vocab_size * arch.width // sharding.axis_size("tensor")
        table *= bool(arch.lm_head) and sharding.axis_size(sharding.ROWS) > 1
        # Peak activation memory is the larger of the logits and one transformer block, gradients included.
        # `teachers` are frozen models, such as distillation's teacher, but not the reference model.
        teachers = [x for name, x in roles.items() if name == x.base != "reference"]
        block = max(self._block(x, tokens, self._length) for x in (self.model, *(x.model for x in teachers)))
        block += footprints.scratch(self.model, tokens)
        # Each trained head needs its logits and their gradient. A frozen teacher model needs only its logits.
        copies = 2 * heads + len(teachers)
        total = self._batch() + max(2 * block + table, copies * (self._logits(rows) + table))
        if self.options.correction == "centered":
            # A second pass over the logits has its own hidden states, with gradients for them and the head.
            head = "embed" if arch.lm_head == "tied" else "lm_head"
            total += 2 * 4 * rows * self.shape.response * arch.width
            total += max(table, sharding.device_bytes({head: weights["policy"].get(head)}))
        for role in (roles[name] for name in weights if not roles[name].trunk):
            model, arch = role.model, role.model.arch
            blocks = arch.layers - (role.depth or 0)
            blocks += arch.encoder.layers if arch.encoder and role.depth is None else 0
            inputs = tokens * arch.width * itemsize(model)  # remat keeps only each block's input
            total += blocks * (inputs if model.remat else self._block(model, tokens, self._length))
        total = max(total, self._batch() + self._tower_backward())
        # Count the gradients twice: their running sum, plus one microbatch's gradients or the weight update.
        gradients = 2 * sharding.device_bytes(weights)
        layer = max(self._layer_copies(self.frozen[name]) for name in ("base", *(x.base for x in teachers)))
        return Phase(self.state, gradients + self._cast() + layer, 0, total)

    # Helpers for the estimates above

    @property
    def _length(self) -> int:
        return self.shape.prompt + self.shape.response

    @property
    def _on_device(self) -> int:
        """The number of responses that each device handles in one training step."""
        return math.ceil(self.shape.prompts * self.shape.group / sharding.axis_size(sharding.ROWS))

    @property
    def _most_responses(self) -> int:
        """Evaluation and beam search may need more responses per prompt than training does."""
        beams = max(self.generation.beams, self.evaluation.beams or 1)
        return self.shape.prompts * max(self.shape.group, beams, self.evaluation.group(training=1))

    @property
    def _minibatch(self) -> int:
        return math.ceil(self._on_device / (self.settings.minibatches if self.algorithm.online else 1))

    def _microbatch(self, rows: int, limit: int) -> int:
        unit = 1 if self.algorithm.splits_groups else self.shape.group
        return unit * min(math.ceil(rows / unit), max(limit // unit, 1))

    def _rows_in(self, microbatcher: Microbatcher, prompts: int) -> int:
        """Returns the size of the largest microbatch for `prompts` prompts, in responses of full length."""
        _, group, prompt, response = self.shape
        batch = Shape.padded(prompts, group, prompt, response)
        shapes = microbatcher.shapes(batch, self.trainer.whole_groups)
        size = max(x.memory(microbatcher.costs) for x in shapes)
        return min(math.ceil(size / (prompt / group + response)), max(microbatcher.limit, shapes[0].group))

    def _tokens(self, rows: int) -> int:
        shared = self.model.arch.causal and self.algorithm.shares_prompts
        prompts = math.ceil(rows / self.shape.group) if shared else rows
        return prompts * self.shape.prompt + rows * self.shape.response

    def _logits(self, rows: int) -> int:
        """Returns the bytes of one chunk of logits."""
        tokens, chunk = rows * self.shape.response, self.train.logits_chunk
        tokens = tokens if chunk_count(tokens, chunk) == 1 else chunk
        return tokens * self.model.arch.vocab_size * 4 if self.model.arch.lm_head else 0

    def _block(self, model: Model, tokens: int, length: int) -> int:
        """Returns the bytes of one block's activations. Unfused attention adds its scores in float32."""
        arch, lora = model.arch, bool(self.networks.settings.lora_rank)
        widths = max(footprints.block_width(x, lora) for x in set(arch.blocks)) * itemsize(model)
        has_bidirectional_images = arch.causal and self.images and self.images.tower.bidirectional
        is_plain = model.attention == PLAIN or has_bidirectional_images
        return tokens * (widths + 8 * arch.heads * length if is_plain else widths)

    def _tower_block(self) -> int:
        """Returns the bytes of one block's activations in the vision tower, if the data has images."""
        if not (images := self.images):
            return 0
        patches = images.tower.side**2
        return self._block(images.encoder, images.tiles_per_device * patches, patches)

    def _tower_backward(self) -> int:
        """Returns the bytes of a trained tower's backward pass, which follows the language model's."""
        if not self.images or self.images.is_frozen:
            return 0
        encoder, patches, block = self.images.encoder, self.images.tower.side**2, self._tower_block()
        kept = patches * encoder.arch.width * itemsize(encoder) if self.model.remat else block
        activations = encoder.arch.layers * kept + 2 * (block + footprints.scratch(encoder, patches))
        # Each tile's gradients are added to those of the tiles before it.
        return activations + sharding.device_bytes(self.trained["policy"]["vision"])

    def _cast(self) -> int:
        """Returns the bytes of the trained weights' 16-bit copy, or 0 if the model computes in float32."""
        return 0 if self.model.dtype == jnp.float32 else sharding.device_bytes(optimized(self.trained)) // 2

    def _batch(self) -> int:
        """Returns the bytes of a batch's large arrays: frozen layers' outputs, images, and `batch.extras`."""
        bases = {role.base: role for role in self.networks.roles.values()}
        activations = self._tokens(self._on_device) * sum(
            (x.model.arch.width + sum(carried_widths(x.model.arch, x.depth).values())) * itemsize(x.model)
            for x in bases.values()
            if x.depth is not None
        )
        if self.images:  # every device gets those of the whole batch
            tokens = self.shape.prompts * self.shape.prompt
            activations += tokens * self.images.width * itemsize(self.model)
        return activations + self._on_device * self._extras

    @functools.cached_property
    def _extras(self) -> int:
        """The bytes per response that a user-defined `Algorithm.measure` adds to `batch.extras`."""
        if (measure := self.algorithm.measure) is None or self.algorithm in ALGORITHMS.values():
            return 0

        def extras(frozen: Params, trained: Params, sequences: Sequences) -> Mapping[str, jax.Array]:
            batch, zeros = Experience(sequences), jnp.zeros(sequences.response.shape)
            if self.algorithm.online:
                measured = dict.fromkeys(["logprobs", "ref_logprobs", "values"], zeros)
                batch = batch.replace(finished=zeros[..., 0] == 0, **measured)
            else:
                batch = batch.replace(columns=dict.fromkeys(self.columns, zeros[..., 0]))
            roles = self.networks.roles
            return measure(roles.forward(roles, frozen, trained, batch), batch, self.settings).extras

        _, group, prompt, response = self.shape
        blank = Sequences.blank(1, prompt, group, response)
        shapes = jax.eval_shape(extras, self.frozen, self.trained, blank)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)) // group

    def _layer_copies(self, params: Params) -> int:
        return footprints.gathered(params) + footprints.dequantized(self.model, params)


def _per_chunk(rows: int, limit: int) -> int:
    """Splits `rows` evenly into the fewest chunks of at most `limit` rows, and returns the chunk size."""
    return math.ceil(rows / math.ceil(rows / limit))
