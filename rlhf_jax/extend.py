"""The building blocks for writing an algorithm. The built-in algorithms import from here, and yours can too.

`docs/extending.md` shows how to write an algorithm, and names a built-in example of each hook.
"""

from rlhf_jax.advantages import AdvantageWeighted, KLPenalty
from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.backlog import Backlog
from rlhf_jax.arrays.batch import (
    Batch,
    Experience,
    Metrics,
    Sequences,
    pad,
    prompt_mean,
    response_mean,
    widened,
)
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.arrays.masking import masked_mean, select, tree_where
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.core.algorithm import (
    Algorithm,
    Evaluator,
    Mix,
    Prefix,
    Term,
    UpdateSettings,
    with_reference,
)
from rlhf_jax.core.roles import TARGET, Forward, Roles
from rlhf_jax.core.trainer import Trainer, entropy_bonus
from rlhf_jax.data.datasets import Examples
from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.forward import (
    feature_moments,
    forward_evaluator,
    map_examples,
    summarize_terms,
    summarize_token_losses,
    term_values,
    token_losses,
)
from rlhf_jax.evaluation.samples import accuracies
from rlhf_jax.hooks import array_function, resolve_value
from rlhf_jax.losses import wins
from rlhf_jax.models.architecture import Architecture, Head, Params
from rlhf_jax.models.layers import Dense, standardized
from rlhf_jax.models.matmul import einsum
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.protocol import Model
from rlhf_jax.networks import (
    CriticSettings,
    Destination,
    ModelSettings,
    Networks,
    export_policy,
    new_head,
    with_moments_folded,
)
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.neural import REWARD_FILE
from rlhf_jax.sampling.decode import Decoder, LogitsProcessor, Request, model_decoder
from rlhf_jax.sampling.rules import FORBIDDEN, top_k_mask, top_p_mask

__all__ = [
    "FORBIDDEN",
    "REWARD_FILE",
    "TARGET",
    "AdvantageWeighted",
    "Algorithm",
    "Architecture",
    "Backlog",
    "Batch",
    "CriticSettings",
    "DecodeBatch",
    "Decoder",
    "Dense",
    "Destination",
    "Encoder",
    "Estimates",
    "Evaluator",
    "Example",
    "Examples",
    "Experience",
    "Forward",
    "Head",
    "KLPenalty",
    "LogitsProcessor",
    "Metrics",
    "Mix",
    "Model",
    "ModelSettings",
    "Networks",
    "Params",
    "Prefix",
    "Request",
    "Roles",
    "Row",
    "Sequences",
    "Term",
    "Trainer",
    "UpdateSettings",
    "UserError",
    "accuracies",
    "array_function",
    "einsum",
    "entropy_bonus",
    "estimates",
    "export_policy",
    "feature_moments",
    "forward_evaluator",
    "hosts",
    "map_examples",
    "masked_mean",
    "model_decoder",
    "new_head",
    "overlay",
    "pad",
    "prompt_mean",
    "resolve_value",
    "response_mean",
    "select",
    "standardized",
    "summarize_terms",
    "summarize_token_losses",
    "term_values",
    "token_losses",
    "top_k_mask",
    "top_p_mask",
    "tree_where",
    "widened",
    "wins",
    "with_moments_folded",
    "with_reference",
]
