"""A Bradley-Terry reward model (Stiennon et al. 2020). A pair is a group of two: the chosen, the rejected."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import losses
from rlhf_jax.algorithms import moments
from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.data.datasets import Batch, Examples
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation import evaluate
from rlhf_jax.evaluation.baselines import accuracies
from rlhf_jax.losses import wins
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.models.layers import HeadLayer
from rlhf_jax.models.overlays import overlay
from rlhf_jax.rewards.neural import REWARD_FILE
from rlhf_jax.rl.algorithm import Algorithm, Setup, Validation
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Method, Metrics, Term, prompt_mean
from rlhf_jax.rl.networks import ModelSettings, Networks, Say
from rlhf_jax.rl.offline import Validator, offline
from rlhf_jax.rl.roles import Forward, params_of
from rlhf_jax.settings import setting

REFERENCES = "reward_model.references"


@dataclass(frozen=True)
class RewardModelSettings:
    margin: float = 0.0  # added to each row's own `margin`
    centering: float = 0.0
    keep_head: bool = True
    zero_head: bool = False
    standardize: bool = setting(False, shapes_weights=True)
    references: str | None = setting(
        None,
        location=True,
        needs=(lambda s: s.normalize_rows, "when reward_model.normalize_rows is 0"),
    )
    normalize_rows: int = 1024


def scores(now: Forward, batch: Experience) -> Metrics:
    found = now.final_output("reward")
    margins = batch.columns.get("margin", jnp.zeros_like(found))
    return {"score": found, "margin": margins, "length": batch.sequences.response_mask.sum(-1)}


def per_pair(rows: Metrics, settings: RewardModelSettings) -> tuple[jax.Array, Metrics]:
    (chosen, rejected), margin = rows["score"].T, rows["margin"][:, 0] + settings.margin
    loss = losses.bradley_terry_loss(chosen, rejected, margin=margin, centering=settings.centering)
    return loss, {"accuracy": wins(chosen, rejected), "score_chosen": chosen, "score_rejected": rejected}


def terms(settings: RewardModelSettings) -> dict[str, Term]:
    term = Term(lambda now, batch: per_pair(scores(now, batch), settings), weights=prompt_mean)
    return {"preference": term}


def validation(settings: RewardModelSettings) -> Validation:
    def summarize(rows: Metrics) -> Estimates:
        loss, others = per_pair(rows, settings)
        means = {"loss": loss, "accuracy": others["accuracy"], "longer_wins": wins(*rows["length"].T)}
        found = {name: estimates.mean(x) for name, x in (means | others).items()}
        found |= accuracies(rows["score"], rows["length"])
        return found | {"length_correlation": estimates.correlation(rows["score"], rows["length"])}

    return Validation(scores, summarize)


def preview(measured: Metrics, rows: Batch) -> tuple:
    pairs = zip(rows.where, measured["score"], strict=True)
    table = [[where, *(f"{x:.3f}" for x in pair)] for where, pair in pairs]
    return "The reward so far", ["", "chosen", "rejected"], table


# Normalisation


def references(setup: Setup) -> Examples:
    """The responses on which the model is to average 0: the first of each example."""
    data, settings = setup.data, setup.settings
    if REFERENCES not in data.others:
        source = settings.references
        rows = data.demonstrations(source, REFERENCES) if source else data.training_rows()
        data.others[REFERENCES] = rows.distinct().first(settings.normalize_rows)
    return data.others[REFERENCES]


def offset(setup: Setup, frozen: Params, trained: Params) -> float | None:
    """What to add to the scores so that the references average 0."""
    if not setup.settings.normalize_rows:
        return None
    evaluator = Validator(setup.passes, validation(setup.settings)).evaluator

    def first_only(frozen: Params, trained: Params, rows: Batch, step: int) -> Metrics:
        firsts = rows._replace(sequences=rows.sequences.first_response())
        return evaluator.measure(frozen, trained, firsts, step)

    rows = evaluate.measure(evaluator._replace(measure=first_only), frozen, trained, references(setup), 0)
    assert rows is not None
    return -float(rows["score"].mean())


def standardized(setup: Setup, frozen: Params, trained: Params) -> Params:
    def read(now: Forward, batch: Experience) -> tuple[jax.Array, jax.Array]:
        return now.final_hidden("reward"), batch.mask.any(-1)

    return moments.measured(
        setup, frozen, trained, read, lambda old, x: overlay(old, {"reward": {"head": x}})
    )


def build(setup: Setup) -> Method:
    if setup.settings.normalize_rows and "train" in setup.data.splits:
        references(setup)  # so that a mistake in them shows before training, and a resume compares them
    initialize = functools.partial(standardized, setup) if setup.settings.standardize else None
    return dataclasses.replace(offline(setup), initialize=initialize)


@dataclass(frozen=True)
class RewardNetworks(Networks):
    """A language model's trunk or an encoder, with a scalar head. Its one role is `reward`."""

    standardize: bool = False

    @classmethod
    def of(cls, model: ModelSettings, settings: RewardModelSettings) -> Networks:
        """Under `keep_head` a classifier continues from its own head. Any other checkpoint gets a new one."""
        checkpoint = model.source()
        keeps = settings.keep_head and checkpoint.has_class_head
        source = dataclasses.replace(checkpoint, use="classifier" if keeps else "trunk")
        if (head := source.arch.head) and head.outputs != 1:
            raise UserError(
                f"model.name: {source.name} has {head.outputs} labels, not one reward. For a new head, set "
                "reward_model.keep_head to false."
            )
        if head and settings.standardize:
            raise UserError(
                f"reward_model.standardize is for a new head, but {source.name} has one. Unset it, or set "
                "reward_model.keep_head to false."
            )
        # An encoder gets its family's classification head, so that Transformers loads the export.
        head = None if source.arch.causal else source.family.architecture(source.config, "classifier").head
        if head and settings.standardize and not head.layer_bias:
            raise UserError(
                f"reward_model.standardize needs a bias in the head, and {source.name} has none. Unset it."
            )
        role = model.role(source).with_head(dataclasses.replace(head or Head(), outputs=1))
        role = dataclasses.replace(
            role, model=dataclasses.replace(role.model, second_type=source.second_type)
        )
        return cls({"reward": role}, {"base": source}, model, settings.zero_head, settings.standardize)

    def new_head(self, key: jax.Array) -> Params:
        arch = self.model.arch
        head = HeadLayer(arch.head or Head()).init(key, jnp.zeros(arch.width))["params"]
        head |= moments.unit(arch.width) if self.standardize else {}
        return head | {
            "score": jax.tree.map(jnp.zeros_like if self.zero_head else jnp.asarray, head["score"])
        }

    def shifted(self, trained: Params, offset: float | None) -> Params:
        if offset is None:
            return trained
        bias = trained["reward"]["head"]["score"]["bias"] + offset
        return overlay(trained, {"reward": {"head": {"score": {"bias": bias}}}})

    def initial(self, bases: Params, key: jax.Array) -> Params:
        return self.initial_with_head("reward", bases, key, self.new_head)

    def as_exported(self, frozen: Params, trained: Params, dtype: str) -> tuple[Params, Params]:
        head = moments.folded(trained["reward"]["head"])
        return super().as_exported(frozen, {"reward": trained["reward"] | {"head": head}}, dtype)

    def export(self, frozen: Params, trained: Params, folder: Path, say: Say, dtype: Any) -> None:
        source, arch = self.source, self.roles["reward"].model.arch
        config: dict[str, Any] = {}
        files = {REWARD_FILE: {"input": "prompt, completion, EOS" if arch.causal else "a pair of texts"}}
        if source.config.get("pad_token_id") in source.stop_tokens:
            config["pad_token_id"] = None  # or Transformers would score the token before EOS
        trained = {"reward": trained["reward"] | {"head": moments.folded(trained["reward"]["head"])}}
        params = params_of(self.roles, "reward", frozen, trained)
        if arch.norm == "layer" and arch.causal and not arch.post_norm and not arch.encoder:
            params, arch = _bias_into_norm(params), dataclasses.replace(arch, head=Head(bias=False))
        self.write(source, params, folder, say, arch=arch, config=config, files=files, dtype=dtype)
        self.export_lora("reward", trained, folder, say, files=files)


def _bias_into_norm(params: Params) -> Params:
    """Transformers' heads have no bias b, but adding b w / |w|^2 to the final norm's has the same effect."""
    weight, bias = (params["head"]["score"][name] for name in ("weight", "bias"))
    shift = bias * weight[0] / jnp.maximum(jnp.sum(weight**2), 1e-30)
    moved = overlay(params, {"final_norm": {"bias": params["final_norm"]["bias"] + shift}})
    return moved | {"head": {"score": {"weight": weight}}}


REWARD_MODEL = Algorithm(
    "reward_model",
    terms,
    RewardModelSettings,
    data="pairs",
    validation=validation,
    build=build,
    networks=RewardNetworks.of,
    offset=offset,
    preview=preview,
    generates=False,
    defaults={"optimizer.learning_rate": 1e-4},
)
