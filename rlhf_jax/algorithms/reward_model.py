"""A Bradley-Terry reward model (Stiennon et al. 2020). A prompt's responses are [chosen, rejected]."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import losses
from rlhf_jax.extend import (
    REWARD_FILE,
    Algorithm,
    Batch,
    CriticSettings,
    Destination,
    Estimates,
    Evaluator,
    Examples,
    Experience,
    Forward,
    Head,
    Metrics,
    ModelSettings,
    Networks,
    Params,
    Roles,
    Sequences,
    Term,
    Trainer,
    UserError,
    accuracies,
    estimates,
    feature_moments,
    forward_evaluator,
    map_examples,
    new_head,
    overlay,
    prompt_mean,
    wins,
    with_moments_folded,
)
from rlhf_jax.settings import setting

REFERENCES = "reward_model.references"


@dataclass(frozen=True)
class RewardModelSettings:
    margin: float = 0.0  # the loss's margin; added to any `margin` column in the data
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


def scores(now: Forward, batch: Experience, settings: object = None) -> Metrics:
    rewards = now.final_output("reward")
    margins = batch.columns.get("margin", jnp.zeros_like(rewards))
    return {"score": rewards, "margin": margins, "length": batch.sequences.response_mask.sum(-1)}


def per_pair(rows: Metrics, settings: RewardModelSettings) -> tuple[jax.Array, Metrics]:
    chosen, rejected = rows["score"].T
    margin = rows["margin"][:, 0] + settings.margin
    loss = losses.bradley_terry_loss(chosen, rejected, margin=margin, centering=settings.centering)
    return loss, {"accuracy": wins(chosen, rejected), "score_chosen": chosen, "score_rejected": rejected}


def terms(settings: RewardModelSettings) -> dict[str, Term]:
    term = Term(lambda now, batch: per_pair(scores(now, batch), settings), weights=prompt_mean)
    return {"preference": term}


def evaluator(trainer: Trainer) -> Evaluator:
    def summarize(rows: Metrics) -> Estimates:
        loss, others = per_pair(rows, trainer.settings)
        means = {"loss": loss, "accuracy": others["accuracy"], "longer_wins": wins(*rows["length"].T)}
        metrics = {name: estimates.mean(x) for name, x in (means | others).items()}
        metrics |= accuracies(rows["score"], rows["length"])
        return metrics | {"length_correlation": estimates.correlation(rows["score"], rows["length"])}

    def preview(measured: Metrics, rows: Batch) -> tuple[str, list[str], list[list[str]]]:
        pairs = zip(rows.where, measured["score"], strict=True)
        table = [[where, f"{chosen:.3f}", f"{rejected:.3f}"] for where, (chosen, rejected) in pairs]
        return "The reward so far", ["", "chosen", "rejected"], table

    return forward_evaluator(trainer, scores, summarize)._replace(preview=preview)


# Normalisation: shifting the scores so that a set of reference responses averages 0


def references(trainer: Trainer) -> Examples:
    """Returns the examples used to centre the reward. Their first responses will average a score of 0."""
    data, settings = trainer.data, trainer.settings
    if REFERENCES not in data.others:
        if settings.references:
            rows = data.demonstrations(settings.references, REFERENCES)
        else:
            rows = data.training_rows()
        data.others[REFERENCES] = rows.distinct().first(settings.normalize_rows)
    return data.others[REFERENCES]


def check(trainer: Trainer) -> None:
    """Loads the examples used to centre the reward, before training starts.

    Errors in that data then show early, and a resumed run can check that the data has not changed.
    """
    if trainer.settings.normalize_rows and "train" in trainer.data.splits:
        references(trainer)


def offset(trainer: Trainer, frozen: Params, trained: Params) -> float | None:
    """Returns the constant to add to all scores so that the reference responses score 0 on average."""
    if not trainer.settings.normalize_rows:
        return None
    rows = map_examples(trainer, scores, frozen, trained, references(trainer), Sequences.first_response)
    return -float(rows["score"].mean())


def initialize(trainer: Trainer, frozen: Params, trained: Params) -> Params:
    """With `standardize`, stores the hidden states' mean and std in the head, to standardise its input."""
    if not trainer.settings.standardize:
        return trained

    def features(now: Forward, batch: Experience) -> tuple[jax.Array, jax.Array]:
        return now.final_hidden("reward"), batch.mask.any(-1)

    return overlay(trained, {"reward": {"head": feature_moments(trainer, frozen, trained, features)}})


# The network


def networks(model: ModelSettings, critic: CriticSettings | None, settings: RewardModelSettings) -> Networks:
    """Builds the reward model: a language model without its LM head, or an encoder, plus a scalar head.

    With `keep_head`, a classifier checkpoint keeps its own head. Any other checkpoint gets a new head.
    """
    model.require_checkpoint("A reward model")
    checkpoint = model.source()
    keeps_head = settings.keep_head and checkpoint.has_class_head
    source = dataclasses.replace(checkpoint, use="classifier" if keeps_head else "trunk")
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
    # An encoder gets its architecture's standard classification head, so Transformers can load the export.
    head = None if source.arch.causal else source.family.architecture(source.config, "classifier").head
    if head and settings.standardize and not head.layer_bias:
        raise UserError(
            f"reward_model.standardize needs a bias in the head, and {source.name} has none. Unset it."
        )
    head, role = dataclasses.replace(head or Head(), outputs=1), model.role(source)
    make_head = functools.partial(
        new_head, head, source.arch.width, zero=settings.zero_head, standardize=settings.standardize
    )
    role = dataclasses.replace(role, model=role.model.with_head(head), new_head=make_head)
    return Networks(Roles({"reward": role}), {"base": source}, model, export=export)


def export(networks: Networks, frozen: Params, trained: Params, to: Destination) -> None:
    source, arch = networks.source, networks.model.arch
    overrides: dict[str, Any] = {}
    files = {REWARD_FILE: {"input": "prompt, completion, EOS" if arch.causal else "a pair of texts"}}
    if source.config.get("pad_token_id") in source.stop_tokens:
        # Unset the pad token, or Transformers would skip the final EOS as padding and score the wrong token.
        overrides["pad_token_id"] = None
    trained = {"reward": with_moments_folded(trained["reward"])}
    params = networks.roles.params("reward", frozen, trained)
    if arch.norm == "layer" and arch.causal and not arch.post_norm and not arch.encoder:
        params, arch = _bias_into_norm(params), dataclasses.replace(arch, head=Head(bias=False))
    if not (to.adapter_only and networks.has_peft_files):
        networks.write(source, params, to, arch=arch, config=overrides, files=files)
    networks.write_lora("reward", trained, to, files=files)


def _bias_into_norm(params: Params) -> Params:
    """Moves the score head's bias b into the final LayerNorm, since Transformers' score heads have no bias.

    For head weights w, adding b * w / |w|^2 to the LayerNorm's bias raises every score by b.
    """
    weight, bias = (params["head"]["score"][name] for name in ("weight", "bias"))
    shift = bias * weight[0] / jnp.maximum(jnp.sum(weight**2), 1e-30)
    moved = overlay(params, {"final_norm": {"bias": params["final_norm"]["bias"] + shift}})
    return moved | {"head": {"score": {"weight": weight}}}


REWARD_MODEL = Algorithm(
    "reward_model",
    terms,
    RewardModelSettings,
    data="pairs",
    generates=False,
    networks=networks,
    initialize=initialize,
    offset=offset,
    evaluator=evaluator,
    check=check,
    defaults={"optimizer.learning_rate": 1e-4},
)
