"""Builds a `Trainer` and its training loop from a config. No weights are loaded, so mistakes show quickly."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.advantages import KLPenalty, Shaping
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.algorithms.mixer import MixerSettings, with_mixer
from rlhf_jax.algorithms.pretraining import PretrainingSettings, with_pretraining
from rlhf_jax.arrays.estimates import Estimates, figures
from rlhf_jax.config.sections import algorithm_of
from rlhf_jax.core.algorithm import Algorithm, Evaluator
from rlhf_jax.core.corrections import CENTERED_TOKENS, with_correction
from rlhf_jax.core.customize import MakerStep, with_user_terms
from rlhf_jax.core.loop import Loop, Selection, TrainSettings
from rlhf_jax.core.offline import offline_step
from rlhf_jax.core.online import online_step
from rlhf_jax.core.pipeline import Pipeline
from rlhf_jax.core.trainer import RolloutSettings, Sizes, Trainer
from rlhf_jax.core.update import AdamW, StepResult
from rlhf_jax.data.datasets import Datasets
from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.episodes.run import RESET_ROOM, Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import EvaluationSettings, run_evaluators
from rlhf_jax.evaluation.forward import forward_evaluator, perplexity_evaluator
from rlhf_jax.evaluation.samples import SampleEvaluator, fixed_answers, longer_side
from rlhf_jax.flax_module import FlaxModule
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.quantization import has_quantized
from rlhf_jax.networks import Networks
from rlhf_jax.parallel import hosts, sharding, transfer
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.rewards.scoring import Rewards
from rlhf_jax.rewards.solved import Solved
from rlhf_jax.run import inputs
from rlhf_jax.run.arguments import Splits
from rlhf_jax.run.session import shard_if_needed, use_mesh
from rlhf_jax.sampling.rules import GenerationSettings, Sampling
from rlhf_jax.sampling.sampler import Sampler, usual_width
from rlhf_jax.sampling.settings import sampling_for
from rlhf_jax.settings import from_config
from rlhf_jax.tasks import TASKS
from rlhf_jax.tools.memory import Hardware, Memory, StepShape
from rlhf_jax.tools.pipeline_memory import PipelineMemory

# What a run is set up for. The user's loss functions are imported only if a loss will be computed.
Purpose = Literal["train", "evaluate", "generate", "inspect"]
Figures = dict[str, dict[str, float]]  # metrics, by data split, baseline or part of `summary.json`

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Run:
    """The networks, trainer and memory estimate built from a config. The weights are kept separately."""

    config: ConfigDict
    networks: Networks
    trainer: Trainer
    memory: Memory

    @property
    def algorithm(self) -> Algorithm:
        return self.trainer.algorithm

    @property
    def data(self) -> Datasets:
        return self.trainer.data

    @functools.cached_property
    def loop(self) -> Loop:
        step: Callable[..., StepResult] = online_step if self.algorithm.online else offline_step
        if (maker := self.config.train.experience_maker) is not None:
            field = "train.experience_maker"
            step = MakerStep(hooks.guarded(hooks.function(maker, field), field))
        elif self.trainer.options.pipelined:
            step = Pipeline(self.trainer, self._own_sampler())
        settings = from_config(TrainSettings, self.config.train)
        solved = self._solved(training=True) if self.config.data.uninformative_weight < 1 else None
        return Loop(self.trainer, step, settings, _selection(self.config, self.data), solved)

    @functools.cached_property
    def evaluators(self) -> list[Evaluator]:
        config, algorithm, evaluators = self.config, self.algorithm, []
        # An offline algorithm that trains on multi-turn episodes has a validation loss only if the held-out
        # rows include responses.
        has_responses = (x.index["response"].any() for x in self.data.held_out.values())
        if not algorithm.online and (algorithm.data != "episodes" or any(has_responses)):
            evaluators.append((algorithm.evaluator or forward_evaluator)(self.trainer))
        if inputs.validates_by_sampling(config):
            samples, rewards, task = self.sample_evaluator, self.trainer.rewards.functions, TASKS[config.task]
            if config.evaluation.pass_at:
                samples = dataclasses.replace(samples, solved=self._solved(training=False))
            evaluators.append(task.evaluator(samples, rewards, self.data, inputs.task_settings(config)))
        if config.evaluation.perplexity:
            evaluators.append(perplexity_evaluator(self.trainer))
        return evaluators

    @property
    def sample_evaluator(self) -> SampleEvaluator:
        return SampleEvaluator.of(self.trainer, from_config(EvaluationSettings, self.config.evaluation))

    def _own_sampler(self) -> tuple[Sampler, Mesh] | None:
        """Returns the sampler and the mesh for the sampler's own devices, if it has any."""
        if not (isinstance(self.memory, PipelineMemory) and (count := self.memory.options.devices)):
            return None
        _, devices = transfer.split_devices(jax.devices(), count, jax.process_count())
        return self.memory.own_sampler, sharding.mesh_of(devices, self.memory.sampler_shape)

    def _solved(self, *, training: bool) -> Solved:
        reward = self.config.reward
        return Solved.of(self.trainer.rewards, reward.solved_by, reward.solved_at, training=training)

    def baselines(self) -> Figures:
        """Scores trivial baselines, such as always preferring the longer answer, on the validation set."""
        config, rows = self.config, self.data.splits["validation"]
        by_rule: dict[str, Estimates] = {}
        if not config.evaluation.baselines:
            return {}
        if self.algorithm.data == "pairs":
            by_rule |= longer_side(rows)
        if inputs.validates_by_sampling(config) and config.environment.factory is None:
            by_rule |= fixed_answers(TASKS[config.task].baselines, self.trainer, rows)
        return {name: figures(x) for name, x in by_rule.items()}

    def evaluate(self, frozen: Params, trained: Params, step: int, draft: Path | None = None) -> Figures:
        """Evaluates each held-out split. With a `draft` folder, each row's results are written in it."""
        results = {}
        for split, examples in self.data.held_out.items():
            folder = draft and draft / f"predictions/evaluate-{split}"
            estimates = run_evaluators(self.evaluators, frozen, trained, examples, step, folder=folder)
            results[split] = figures(estimates or {})
        return results

    def held_out_fingerprints(self) -> dict[str, str]:
        return {f"data.{split}": examples.fingerprint() for split, examples in self.data.held_out.items()}

    def with_microbatch_size(self, size: int) -> "Run":
        """Returns a copy of the run whose gradient updates use microbatches of `size`."""
        if size == self.trainer.sizes.update:
            return self
        sizes, whole = self.trainer.sizes._replace(update=size), _keeps_groups_whole(self.config, size)
        trainer = dataclasses.replace(self.trainer, sizes=sizes, whole_groups=whole)
        return dataclasses.replace(self, trainer=trainer)

    def offset(self, frozen: Params, trained: Params) -> float | None:
        """Returns the bias that centres a reward model's scores, or None for other algorithms."""
        return self.algorithm.offset(self.trainer, frozen, trained) if self.algorithm.offset else None


def prepare(config: ConfigDict, splits: Splits) -> Run:
    """Sets up a training run, and performs all the checks that are possible without loading weights."""
    hooks.refuse_placeholder(config.optimizer.custom, "optimizer.custom")
    run = set_up(config, splits, "train", use_mesh=functools.partial(use_mesh, training=True))
    if config.data.check_memory:
        for field, examples in run.data.by_field.items():
            run.memory.refuse_longest_row(examples, trained=field in ("data.train", "pretraining.data"))
    frozen = [run.memory.frozen, *(model.shapes for model in run.memory.reward_models)]
    if config.model.quantize and not has_quantized(frozen):
        raise UserError(
            "model.quantize has no effect, since this run has no frozen matrix whose width is a multiple of "
            "64. To freeze the model and train an adapter, set model.lora_rank."
        )
    if config.model.train_vision and not run.data.splits["train"].summary.has_images:
        raise UserError("model.train_vision has no effect, since the training data has no images.")
    _ = run.loop, run.evaluators  # constructing these validates their settings
    return run


def set_up(
    config: ConfigDict,
    splits: Splits,
    purpose: Purpose,
    hardware: Hardware | None = None,
    use_mesh: Callable[[ConfigDict], object] | None = None,
) -> Run:
    """Reads the data and builds the trainer. Batch sizes are chosen for `hardware`, or for this machine.

    If `use_mesh` is given, the config's default mesh may change to fit the run. `use_mesh(config)` must then
    make the new mesh current, so no weights may have been loaded yet.
    """
    algorithm, generating = algorithm_of(config.algorithm), purpose == "generate"
    computes_loss = purpose == "train" or (purpose == "evaluate" and not algorithm.online)
    networks, kl = inputs.make_networks(config), _kl_penalty(config, convert=computes_loss)
    networks = dataclasses.replace(networks, keeps_initial_weights=_reads_initial_weights(config, kl))
    settings = inputs.algorithm_settings(config, convert=computes_loss)
    generation = inputs.sampling_settings(config)
    sampling = sampling_for(networks.source, **generation) if algorithm.generates else None
    environment = from_config(EnvironmentSettings, config.environment)
    episodes = None
    if sampling and environment.enabled:
        episodes = Episodes.of(networks.source, environment, sampling, config.data.max_prompt_length)

    with hosts.synchronized_errors():  # a file may be missing on only some of the hosts
        data = inputs.make_datasets(config, splits, networks, episodes, generating)
        optimizer = _optimizer(config, data)
        rewards = inputs.make_scoring(config, data, episodes, optimizer.steps, generating)
    memory = _memory(config, networks, data, rewards, optimizer, generating, hardware or Hardware.here())
    trains = purpose in ("train", "inspect")
    if trains and memory.options.pipelined:
        memory = PipelineMemory.of(memory, environment)
        data.order = data.order and dataclasses.replace(data.order, delay=max(memory.options.lag, 1))
    if use_mesh and shard_if_needed(config, memory, trains=trains):
        use_mesh(config)
        memory = dataclasses.replace(memory)  # estimates again, on the new mesh
    sizes, train = memory.sizes, config.train
    for model, rows in zip(memory.reward_models, sizes.reward, strict=True):
        model.rows = rows

    algorithm = _customized(config, data) if computes_loss else algorithm  # this may read more data
    trainer = memory.trainer = Trainer(
        algorithm=algorithm,
        settings=settings,
        roles=networks.roles,
        sizes=Sizes(train.batch_size, sizes.measure, sizes.update, train.logits_chunk),
        optimizer=optimizer,
        data=data,
        seed=config.seed,
        images=networks.images if data.has_images else None,
        sampler=sampling and _sampler(config, sampling, data, memory),  # type: ignore[arg-type]
        group=config.generation.responses_per_prompt,
        rewards=rewards,
        episodes=episodes,
        kl=kl,
        shaping=from_config(Shaping, config.score),
        options=_rollout_options(config, rewards) if purpose == "train" else RolloutSettings(),
        recompute_logprobs=_recomputes_logprobs(config),
        sampling=sampling if algorithm.online else None,
        whole_groups=_keeps_groups_whole(config, sizes.update),
    )
    if purpose == "train" and trainer.algorithm.check:
        trainer.algorithm.check(trainer)
    if purpose == "train" and sampling and algorithm.online:
        _warn_if_biased(sampling, networks)
    return Run(config, networks, trainer, memory)


def _reads_initial_weights(config: ConfigDict, kl: KLPenalty) -> bool:
    """Returns True if anything may run the policy as it was before training, usually as the reference."""
    algorithm, train = algorithm_of(config.algorithm), config.train
    has_hooks = train.loss_terms or train.experience_maker is not None
    # The rewriting task compares with the untrained model's rewrites.
    if has_hooks or algorithm not in ALGORITHMS.values() or config.task == "rewriting":
        return True
    has_other_reference = config.reference.name or config.reference.sync_every
    return bool(algorithm.measure or kl.coef) and not has_other_reference


def _customized(config: ConfigDict, data: Datasets) -> Algorithm:
    """Adds the user's loss terms, the sampler's correction, MIXER and the pretraining loss, where enabled."""
    terms, user = config.train.loss_terms, hooks.UserValues(config.user.to_dict())
    algorithm = with_user_terms(algorithm_of(config.algorithm), terms, user)
    algorithm = with_correction(algorithm, from_config(RolloutSettings, config.rollout), terms)
    if config.mixer.length:
        algorithm = with_mixer(algorithm, from_config(MixerSettings, config.mixer))
    if config.pretraining.data and "train" in data.splits:
        texts = data.demonstrations(config.pretraining.data, "pretraining.data", pretraining=True)
        data.others["pretraining.data"] = texts
        algorithm = with_pretraining(algorithm, from_config(PretrainingSettings, config.pretraining), texts)
    return algorithm


def _kl_penalty(config: ConfigDict, convert: bool) -> KLPenalty:
    algorithm = algorithm_of(config.algorithm)
    samples_nothing = algorithm in ALGORITHMS.values() and not inputs.validates_by_sampling(config)
    if "kl." in algorithm.ignores or samples_nothing:
        return KLPenalty(0.0)
    if not (convert and algorithm.online):
        return from_config(KLPenalty, config.kl)
    # A KL term in the loss defaults to the k3 estimator, because the expected gradient of k1 is 0.
    default = algorithm.kl_estimator or ("k3" if algorithm.kl_in_loss else "k1")
    builtin = {"k1": lambda: k1, "k3": lambda: k3}
    estimator = hooks.array_function(config.kl.estimator or default, "kl.estimator", builtin=builtin)
    return from_config(KLPenalty, config.kl, estimator=estimator)


def _recomputes_logprobs(config: ConfigDict) -> bool:
    """Returns True if the config requires recomputing the old log-probs instead of reusing the sampler's."""
    module = config.model.module
    rounds = isinstance(module, FlaxModule) and module.half_precision
    # Under a lag the sampler's log-probs are stale, and the weights of a user's term may read the old ones.
    reads_both = config.rollout.sampler_cap or (config.rollout.lag and config.train.loss_terms)
    return rounds or bool(reads_both) or config.train.experience_maker is not None


def _keeps_groups_whole(config: ConfigDict, microbatch_size: int) -> bool:
    """A user's loss term may compare the responses of a group, so they then stay together if they fit."""
    fits = config.generation.responses_per_prompt <= microbatch_size
    return not algorithm_of(config.algorithm).splits_groups or (bool(config.train.loss_terms) and fits)


def _rollout_options(config: ConfigDict, rewards: Rewards) -> RolloutSettings:
    """Checks `dynamic_reward`. In the result, None there stands for the weighted sum of all rewards."""
    options, names = from_config(RolloutSettings, config.rollout), [x.name for x in rewards.functions]
    name = options.dynamic_reward
    if options.dynamic_batches == 1 or name in names:
        return options
    if name == "total" or (name is None and sum(bool(x.weight) for x in rewards.functions) < 2):
        return dataclasses.replace(options, dynamic_reward=None)
    raise UserError(
        f"rollout.dynamic_reward is {name!r}, but dynamic sampling must know whose ties count, since a "
        f"reward such as a length penalty hides ties in the others. Name one of {names} (DAPO uses "
        "correctness), or 'total' for their weighted sum."
    )


def _warn_if_biased(sampling: Sampling, networks: Networks) -> None:
    processor = networks.processor_shapes
    if processor and processor.masks_tokens:  # NLPO filters tokens in the loss too, so it is unbiased
        sampling = dataclasses.replace(sampling, top_k=0, top_p=1.0, min_p=0.0, no_repeat_ngram_size=0)
    if sampling.filtered:
        log.warning(
            "Top-k, top-p, min-p, a repetition penalty, an n-gram ban, beams or a temperature of 0 steer the "
            "sampler, but the loss scores the plain policy, so its gradient and the KL estimates are biased."
        )


def _optimizer(config: ConfigDict, data: Datasets) -> AdamW:
    epochs, warmup, has_rows = config.train.epochs, config.optimizer.warmup_steps, "train" in data.splits
    steps = _steps_of(epochs, config, data) if epochs and has_rows else config.train.steps or 1
    if (has_rows or not epochs) and warmup >= steps:
        raise UserError(f"optimizer.warmup_steps = {warmup} would outlast the {steps} steps.")
    # An optimizer passed as a Python object is not saved in `config.json`. Only training needs it, so other
    # modes use a default optimizer in its place.
    if hooks.is_placeholder(config.optimizer.custom):
        return AdamW(steps=steps)
    return from_config(AdamW, config.optimizer, "optimizer", steps=steps)


def _selection(config: ConfigDict, data: Datasets) -> Selection:
    evaluation = config.evaluation
    metric, lower_is_better = evaluation.best_metric, evaluation.lower_is_better
    if lower_is_better is None:
        sets = data.splits["validation"].sources if "validation" in data.splits else ()
        parts = (metric or "").split("/")
        kind = parts[1] if parts[0] in sets and parts[1:] else parts[0]
        lower_is_better = kind in ("loss", "perplexity", "teacher_kl")
    every = _steps_of(evaluation.every_epochs, config, data) if evaluation.every_epochs else evaluation.every
    return Selection(every, metric, lower_is_better, evaluation.patience)


def _steps_of(epochs: float, config: ConfigDict, data: Datasets) -> int:
    return math.ceil(epochs * len(data.splits["train"]) / config.train.batch_size)


def _memory(
    config: ConfigDict,
    networks: Networks,
    data: Datasets,
    rewards: Rewards,
    optimizer: AdamW,
    generating: bool,
    hardware: Hardware,
) -> Memory:
    algorithm, generation = algorithm_of(config.algorithm), from_config(GenerationSettings, config.generation)
    first = next(iter(data.splits.values()), None)
    prompt, response = (first.width, first.response_width) if first else data.encoder.longest
    if config.environment.factory is not None:  # leave room for the text that `reset` may add
        prompt = config.data.max_prompt_length or prompt + RESET_ROOM
        suffix = min(prompt, RESET_ROOM) * (generation.responses_per_prompt > 1)
        generation = dataclasses.replace(generation, max_new_tokens=generation.max_new_tokens + suffix)
    shape = StepShape(config.train.batch_size, 2 if algorithm.data == "pairs" else 1, prompt, response)
    if algorithm.online or generating:
        shape = shape._replace(group=generation.responses_per_prompt, response=generation.max_new_tokens)
    functions: list[object] = [reward.fn for reward in rewards.functions]
    # `--mode=plan` can run without data, so assume that labelled data has a numeric `label` column.
    assumed_columns = ("label",) if algorithm.data == "labelled" else ()
    return Memory(
        algorithm=algorithm,
        settings=inputs.algorithm_settings(config),
        train=from_config(TrainSettings, config.train),
        generation=generation,
        options=from_config(RolloutSettings, config.rollout),
        evaluation=from_config(EvaluationSettings, config.evaluation),
        networks=networks,
        optimizer=optimizer,
        reward_models=[fn for fn in functions if isinstance(fn, ModelReward)],
        shape=shape,
        hardware=hardware,
        columns=first.summary.numeric if first else assumed_columns,
        images=networks.images if data.has_images else None,
    )


def _sampler(config: ConfigDict, sampling: Sampling, data: Datasets, memory: Memory) -> Sampler:
    shape, sizes, width = memory.shape, memory.sizes, None
    if data.splits:
        lengths = np.concatenate([x.index["prompt"] for x in data.splits.values()])
        width = usual_width(lengths, shape.prompts, shape.group * sampling.max_new_tokens)
    likeliest = min(CENTERED_TOKENS, memory.model.arch.vocab_size) * (config.rollout.correction == "centered")
    keeps_encoding = memory.networks.roles.encoder_frozen
    return Sampler(memory.model, sampling, sizes.sample, sizes.layout, width, keeps_encoding, likeliest)
