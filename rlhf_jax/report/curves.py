"""Chooses the report's curves from the metrics that were logged, and gives each a title and a hint."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

TRAINING, VALIDATION, OTHER = "Training", "Validation", "Other metrics"
# The training curves that come first. Each entry is (metric, fixed x axis or None, title, how to read it).
CHARTS = (
    ("reward", None, "Reward", "This is the reward before any penalty. It should rise."),
    ("kl", None, "KL", "The KL from the reference model is given in nats per response."),
    ("reward", "kl", "Reward against KL", "Points that lie higher and further to the left are better."),
    ("entropy", None, "Entropy", "The unit is nats per token. Near 0, the policy no longer explores."),
    ("clip_fraction", None, "Clip fraction", "Above about 0.3, the updates are too large."),
    ("explained_variance", None, "Explained variance", "A perfect critic scores 1, and a useless one 0."),
    ("length", None, "Length", "This is the mean number of tokens in a response."),
    ("turns", None, "Turns", "This is the mean number of turns that the model takes in an episode."),
    ("tool_calls", None, "Tool calls", "This is the mean number of tool calls in an episode."),
    ("tool_failures", None, "Tool failures", "This many calls per episode were malformed or gave an error."),
    ("loss", None, "Loss", "The loss should fall in offline training. Online, its target keeps moving."),
    ("accuracy", None, "Accuracy", "This is the share of training pairs that the model ranks correctly."),
    ("uninformative", None, "Uninformative prompts", "These prompts' last group was all right or all wrong."),
    ("router_load", None, "Router load", "The busiest expert gets this multiple of the average load."),
)
PHASES = {"sampling": "time/sample", "scoring": "time/score", "updating": "time/update"}
IDLE = {"sampler": "time/sampler_idle", "rewards": "time/rewards_idle", "trainer": "time/trainer_idle"}
AGAINST_K = {
    "pass": (
        "pass@k",
        "At least one of k responses is right. Curves that meet at large k mean no new solutions.",
    ),
    "maj": (
        "Majority vote",
        "The commonest answer among k responses is right. A band is one standard error.",
    ),
}
# The metrics whose names would not explain themselves as titles.
_NAMES = {
    "kl": "KL",
    "kl_k3": "KL by the k3 estimator",
    "kl_coef": "weight of the KL penalty",
    "approx_kl": "KL from the policy that sampled",
    "teacher_kl": "KL to the teacher",
    "finished": "share of responses that stopped",
    "unscored": "share of responses without a score",
    "tied_groups": "share of groups with equal rewards",
    "score": "reward after transforms",
    "value": "critic's mean value",
    "ratio": "importance ratio",
    "grad_norm": "gradient norm",
    "memory/peak": "peak memory in bytes",
}
_PATTERNS = {"reward": "{} reward", "loss": "{} loss", "logged": "{}"}  # titles by a metric's prefix
# The validation metrics that describe the samples, rather than say how good they are.
_DIAGNOSTICS = ("kl", "kl_k3", "entropy", "length", "finished")


class Curves(NamedTuple):
    """Metrics that share a chart. If several groups of runs are compared, each metric gets its own."""

    title: str
    hint: str
    metrics: dict[str, str]  # the logged name of each line, by its label
    section: str = TRAINING
    axis: str | None = None  # the x axis, unless it is the user's choice


def curves(names: Sequence[str]) -> Iterator[Curves]:
    """Yields curves that cover all these metrics, apart from the times."""

    def below(prefix: str) -> dict[str, str]:
        return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}

    first = [Curves(title, hint, {"": name}, axis=axis) for name, axis, title, hint in CHARTS]
    if len(rewards := below("reward/")) > 1:
        first.insert(1, Curves("Each reward", "The rewards are shown before their weights apply.", rewards))
    if "lag" in names:
        hint = "The sampler's log-probs differ from the trainer's by this many nats per token."
        first.append(Curves("Staleness of the samples", hint, {"": "sampler_gap"}))
    yield from first
    covered = {"step", *rewards.values(), *(name for x in first for name in x.metrics.values())}
    held_out = by_set(list(below("validation/")))
    for name in names:
        if name not in covered and not name.startswith(("validation/", "time/")):
            is_users = name.startswith("logged/") or (name in held_out and name not in _DIAGNOSTICS)
            yield Curves(_title(name), f"Logged as {name}.", {"": name}, TRAINING if is_users else OTHER)
    for name, sets in held_out.items():
        is_minor = name in _DIAGNOSTICS or ("@" in name and name != "pass@1")
        is_minor |= name.startswith("loss/") or (name.startswith("reward/") and len(rewards) == 1)
        metrics = {label: f"validation/{x}" for label, x in sets.items()}
        hint = f"This is {name} on held-out data."
        yield Curves(f"Validation {_words(name)}", hint, metrics, OTHER if is_minor else VALIDATION)


def by_set(names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Maps each validation metric to its name in every named set. The key "" stands for all sets together."""
    metrics: dict[str, dict[str, str]] = {}
    for name in names:
        prefix, _, rest = name.partition("/")
        label, metric = (prefix, rest) if rest in names and prefix not in _PATTERNS else ("", name)
        metrics.setdefault(metric, {})[label] = name
    return metrics


def _words(name: str) -> str:
    prefix, _, rest = name.partition("/")
    words = _PATTERNS[prefix].format(rest) if rest and prefix in _PATTERNS else name
    return _NAMES.get(name, words.replace("_", " ").replace("reward reward", "reward"))


def _title(name: str) -> str:
    return (words := _words(name))[:1].upper() + words[1:]
