"""Every method on a task small enough to enumerate, measured against the policy where it should end.

    python experiments/optimality.py [--methods ppo dpo] [--seeds 0 1 2] [--plot=FILE]

The task has two prompts and four tokens, one of which is EOS. A response has one to three tokens. The
reference is a random one-block GPT-2, the reward r is ln 2 for each token that matches the prompt's wanted
response, and the KL weight beta is 0.5. `docs/results.md` has the results.

The targets are computed in NumPy, and share no code with the library. Below, y is a response, s a prompt with
the start of a response, a the next token, and ref the reference.

PPO, RLOO and DPO maximise the mean reward minus beta times the KL. DPO gets pairs in exact Bradley-Terry
proportions. The optimum, and the values that PPO's critic should learn, are:

    p(y) ∝ ref(y) exp(r(y) / beta)          V(s) = beta log E_ref[exp(r / beta) | s]

NLPO reaches the same optimum among the responses that its mask allows, and its KL is measured among those.
The mask is the reference's top three tokens and EOS, and is never refreshed.

Sequence-level PPO penalises the mean KL per token, so the KL counts for less in a longer response. With the
k1 estimator, and the critic's V as the constant that makes p sum to 1:

    p(y) = ref(y) exp(length(y) (r(y) - V) / kl.coef)

GRPO has k3 in the loss, where its gradient is that of KL(ref, p) at each state, and it divides rewards by
their group's standard deviation. Both move its target. With A(y) the expected advantage of y in a group of
four, and w(y) = 1 for `dapo` or 1 / length(y) for `grpo`, it converges where this is the same for every a:

    E_p[w (A + beta (ref(a|s) / p(a|s) - 1)) | s, a]

ILQL has no KL to the reference. With mu the data's distribution and r standardised, it converges to:

    Q(s, a) = (r at the last token, else gamma V(s a)) - cql_coef / 2 (softmax(Q(s))[a] / mu(a|s) - 1)
    V(s)    = the tau-expectile of Q(s, a) under mu
    p(a|s)  ∝ mu(a|s) exp(ilql.beta Q(s, a))

An array is [prompts, responses], or [prompts, responses, LENGTH] with an entry for each token.
"""

import argparse
import functools
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import rlhf_jax
from rlhf_jax import Policy, functional
from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.workdir import checkpoints

VOCABULARY, LENGTH, EOS = 4, 3, 0
WANTED = {"1": (2, 3, 1), "3 2": (3, EOS, None)}  # for each prompt, the token that pays at each position
PROMPTS = list(WANTED)
RESPONSES = [
    y
    for length in range(1, LENGTH + 1)
    for y in itertools.product(range(VOCABULARY), repeat=length)
    if EOS not in y[:-1] and (y[-1] == EOS or length == LENGTH)
]
TOKENS = np.array([y + (-1,) * (LENGTH - len(y)) for y in RESPONSES])
LIVE = TOKENS >= 0
LENGTHS = LIVE.sum(-1)
MATCHES = np.array([(wanted == TOKENS).sum(-1) for wanted in WANTED.values()])
REWARD = np.log(2) * MATCHES  # so that Bradley-Terry odds are ratios of whole numbers
# SAME[t, i, j] is 1 if responses i and j agree on their first t tokens.
SAME = np.array([(TOKENS[:, None, :t] == TOKENS[:, :t]).all(-1) for t in range(LENGTH + 1)], float)

BETA, GROUP, TOP_K = 0.5, 4, 3
MEAN_BETA = LENGTH * BETA  # sequence-level PPO penalises the mean over tokens, not the sum
ILQL = {"tau": 0.8, "gamma": 0.9, "cql_coef": 0.5, "beta": 1.5}
COPIES = 1 + (TOKENS == 1).any(-1)  # of each response in ILQL's data
EVERY = 25  # steps between the plot's points


def normalized(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(-1, keepdims=True)


def per_token(p: np.ndarray) -> np.ndarray:
    """Each token's probability given those before it; 1 in the padding."""
    return np.stack([(p @ SAME[t + 1]) / (p @ SAME[t]) for t in range(LENGTH)], -1)


def given(p: np.ndarray, x: np.ndarray, t: int) -> np.ndarray:
    """The mean of x under p, given a response's first t tokens."""
    return (p * x) @ SAME[t] / (p @ SAME[t])


def kl(p: np.ndarray, target: np.ndarray) -> float:
    """The mean over prompts, among the responses that the target allows."""
    p = normalized(p * (target > 0))
    return float((p[p > 0] * np.log(p[p > 0] / target[p > 0])).sum() / len(p))


class Target(NamedTuple):
    policy: np.ndarray
    values: np.ndarray | None = None  # before each token, or only before the first


def optimum(ref: np.ndarray) -> Target:
    gain = np.exp(REWARD / BETA)
    values = [BETA * np.log(given(ref, gain, t)) for t in range(LENGTH)]
    return Target(normalized(ref * gain), np.stack(values, -1))


def critic_free_optimum(ref: np.ndarray) -> Target:
    return Target(optimum(ref).policy)


def nlpo_target(ref: np.ndarray) -> Target:
    """The optimum among responses whose every token is EOS or one of the reference's TOP_K."""
    chances, allowed = per_token(ref), np.ones(ref.shape, bool)
    for t in range(LENGTH):
        rivals = (SAME[t] - SAME[t + 1]) / SAME[t + 1].sum(-1)  # each other token counts once
        likelier = (rivals * (chances[:, None, :, t] > chances[:, :, None, t])).sum(-1).round()
        allowed &= (likelier < TOP_K) | (TOKENS[:, t] == EOS)
    return Target(normalized(optimum(ref).policy * allowed))


def sequence_ppo_target(ref: np.ndarray) -> Target:
    """ref exp(length (reward - V) / MEAN_BETA), where V makes it sum to 1."""
    value = np.zeros((len(ref), 1))
    for _ in range(100):
        p = ref * np.exp(LENGTHS * (REWARD - value) / MEAN_BETA)
        value += MEAN_BETA / LENGTH * np.log(p.sum(-1, keepdims=True))
    return Target(p, np.broadcast_to(value[..., None], (*ref.shape, 1)))


def grpo_target(ref: np.ndarray, weights: Any = 1.0) -> Target:
    """Follows the expected update, with `weights` on a response's tokens, until it vanishes."""
    groups = np.array(list(itertools.product(range(LENGTH + 1), repeat=GROUP)))  # of numbers of matches
    rewards = np.log(2) * groups
    first = (rewards[:, 0] - rewards.mean(-1)) / (rewards.std(-1, ddof=1) + 1e-4)
    p, matches = ref, np.eye(LENGTH + 1)[MATCHES]
    for _ in range(5000):
        others = np.einsum("py,pym->pm", p, matches)[:, groups[:, 1:]].prod(-1)
        advantage = np.einsum("pg,pyg->py", others * first, matches[..., groups[:, 0]])
        pull = advantage[..., None] + BETA * (per_token(ref) / per_token(p) - 1)  # the second is from k3
        step = sum(
            given(p, weights * pull[..., t], t + 1) - given(p, weights * pull[..., t], t)
            for t in range(LENGTH)
        )
        if abs(step).max() < 1e-8:
            return Target(p)
        p = normalized(p * np.exp(0.1 * step))
    raise ArithmeticError("GRPO's expected update did not vanish.")


def ilql_target(ref: np.ndarray) -> Target:
    """Solves for Q and V from the last token to the first. The starting model plays no part."""
    tau, gamma, cql, beta = (ILQL[name] for name in ("tau", "gamma", "cql_coef", "beta"))
    data = normalized(np.broadcast_to(COPIES, ref.shape))
    every = np.repeat(REWARD, COPIES, -1)
    returns = (REWARD - every.mean()) / every.std(ddof=1)
    p, value, values = np.ones(ref.shape), np.zeros(ref.shape), []
    for t in reversed(range(LENGTH)):
        cloned, actions = per_token(data)[..., t], SAME[t] / SAME[t + 1].sum(-1, keepdims=True)
        q = backup = np.where(t + 1 == LENGTHS, returns, gamma * value)
        for _ in range(1000):
            softmax = np.exp(q) / (np.exp(q) @ actions)
            q = q - 0.1 * (q - backup + cql / 2 * (softmax / cloned - 1))
            value = given(data * np.where(q >= value, tau, 1 - tau), q, t)
        guided = cloned * np.exp(beta * q)
        p *= guided / (guided @ actions)
        values.insert(0, value)
    return Target(p, np.stack(values, -1))


class Method(NamedTuple):
    title: str
    algorithm: str
    target: Callable[[np.ndarray], Target]  # of the reference
    settings: dict[str, Any]


ONLINE = {"kl.coef": BETA, "generation.responses_per_prompt": GROUP, "train.batch_size": 32}
PPO = ONLINE | {"ppo.epochs": 2, "ppo.value_coef": 1.0, "train.steps": 200}
NLPO = PPO | {"nlpo.top_mask": TOP_K, "critic.trunk": "separate", "train.steps": 150}
COATI = ONLINE | {"kl.coef": MEAN_BETA, "kl.estimator": "k1"}
# These two gradients stay noisy at the target, so they need more samples.
GRPO = ONLINE | {"train.steps": 300, "train.batch_size": 64, "optimizer.learning_rate": 2e-3}
GRPO |= {"kl.importance_weighted": False}  # `grpo_target` is for the plain k3 term
DPO = {"dpo.beta": BETA, "train.steps": 400, "train.batch_size": 128}
GUIDED = {"ilql": ILQL | {"sync_rate": 0.2}, "train.steps": 300, "train.batch_size": 2 * int(COPIES.sum())}
METHODS = {
    "ppo": Method("PPO", "ppo", optimum, PPO),
    "rloo": Method("RLOO", "rloo", critic_free_optimum, ONLINE),
    "dpo": Method("DPO", "dpo", critic_free_optimum, DPO),
    "nlpo": Method("NLPO", "nlpo", nlpo_target, NLPO),
    "coati": Method("Sequence-level PPO, k1", "coati", sequence_ppo_target, COATI),
    "grpo": Method("GRPO, dapo", "grpo", grpo_target, GRPO),
    "grpo_per_response": Method(
        "GRPO, grpo",
        "grpo",
        functools.partial(grpo_target, weights=1 / LENGTHS),
        GRPO | {"grpo.reduction": "grpo"},
    ),
    "ilql": Method("ILQL", "ilql", ilql_target, GUIDED),
}


def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    pairs = zip(prompts, completion_ids, strict=True)
    return [REWARD[PROMPTS.index(x), RESPONSES.index(tuple(y))] for x, y in pairs]


def rows_for(algorithm: str) -> list[dict[str, Any]]:
    texts = [" ".join(str(token) for token in y if token != EOS) for y in RESPONSES]
    cells = list(np.ndindex(REWARD.shape))
    if algorithm == "dpo":  # each response meets six others, and wins as often as Bradley-Terry says
        return [
            {"prompt": PROMPTS[x], "chosen": texts[y], "rejected": texts[(y + offset) % len(texts)]}
            for x, y in cells
            for offset in (-17, -7, -1, 1, 7, 17) * 2 ** MATCHES[x, y]
        ]
    if algorithm == "ilql":
        return [
            {"prompt": PROMPTS[x], "completion": texts[y], "reward": REWARD[x, y]}
            for x, y in cells
            for _ in range(COPIES[y])
        ]
    return [{"prompt": prompt} for prompt in PROMPTS] * 32


class Reference(NamedTuple):
    folder: Path
    policy: np.ndarray


def make_reference(folder: Path) -> Reference:
    """Saves a one-block GPT-2, with weights large enough for its distribution to be far from uniform."""
    model, params = functional.load(f"tiny-random:gpt2,n_layer=1,n_positions=8,vocab_size={VOCABULARY}")
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.12, x.shape).astype("f") if x.ndim > 1 else x, params)
    functional.save(model, params, folder)
    return Reference(folder, measure(Policy.from_pretrained(folder))[0])


def measure(policy: Policy, guided: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Each response's probability, and the critic's values."""
    found = policy.eval(PROMPTS, [TOKENS] * len(PROMPTS))
    p = np.exp(found.logprobs.astype(float).sum(-1))
    if guided:  # only the sampler knows that distribution. A response that it never draws counts as 0
        drawn, p = policy.sample(PROMPTS, responses_per_query=8192, key=0), np.zeros(p.shape)
        x, draw, y = np.nonzero((drawn.tokens[:, :, None] == TOKENS).all(-1))
        p[x, y] = np.exp(drawn.logprobs.sum(-1))[x, draw]
    np.testing.assert_allclose(p.sum(-1), 1, atol=2e-3 if guided else 1e-5)
    return p, found.values


def train(name: str, reference: Reference, workdir: Path, settings: Any = (), **hooks: Any) -> Any:
    method = METHODS[name]
    config = base_config(method.algorithm)
    common = {
        "model.name": str(reference.folder),
        "generation.max_new_tokens": LENGTH,
        "optimizer": {"learning_rate": 5e-3, "warmup_steps": 10, "b2": 0.99, "eps": 1e-5},
        "train": {"steps": 150, "checkpoint_every": 0, "microbatch_size": 256},
        "evaluation.before": False,
        "log": {"quiet": True, "tensorboard": False, "samples_every": 0},
        "mesh.data": 1,
    }
    offline = method.algorithm in ("dpo", "ilql")
    common |= {"data.max_completion_length": LENGTH} if offline else {"reward.functions": (reward,)}
    for layer in (common, method.settings, dict(settings)):
        override(config, layer)
    rows = rows_for(method.algorithm)
    return rlhf_jax.train(config, workdir, train_data=rows, validation_data=rows[:2], **hooks)


class Distance(NamedTuple):
    start: float  # the reference's KL to the target
    end: float
    value_error: float | None  # the root mean square, over the states that the target visits

    @property
    def left(self) -> float:
        return self.end / self.start


def distance(name: str, reference: Reference, policy: Policy) -> Distance:
    target, (p, values) = METHODS[name].target(reference.policy), measure(policy, guided=name == "ilql")
    error = None
    if target.values is not None:
        slots = target.values.shape[-1]
        visits = (target.policy[..., None] * LIVE)[..., :slots]
        error = float(np.sqrt(np.average((values[..., :slots] - target.values) ** 2, weights=visits)))
    return Distance(kl(reference.policy, target.policy), kl(p, target.policy), error)


def curve(name: str, reference: Reference, result: Any) -> dict[int, float]:
    """The share of the starting KL that is left at each checkpoint. It replaces the policy's weights."""
    policy, folder, left = result.policy, result.workdir / "checkpoints", {}
    for step in range(EVERY, int(result.state.step) + 1, EVERY):
        policy.trained |= checkpoints.restore(folder, step, {"trained": result.state.trained})["trained"]
        left[step] = distance(name, reference, policy).left
    return {0: 1.0} | left


def draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, left), marker in zip(curves.items(), "osD^vP*X", strict=False):
        axes.semilogy(left.keys(), left.values(), marker=marker, markersize=3, label=METHODS[name].title)
    axes.axhline(0.02, color="grey", linestyle=":", label="The tests' limit")
    axes.set(xlabel="Step", ylabel="KL to the target / its starting value")
    figure.legend(loc="outside right center", fontsize="small")
    figure.savefig(path, dpi=110, metadata={"Software": None})


def table_row(name: str, reference: Reference, runs: list[Distance]) -> str:
    apart = kl(METHODS[name].target(reference.policy).policy, optimum(reference.policy).policy)
    left = ", ".join(f"{run.left:.2%}" for run in runs)
    errors = ", ".join(f"{run.value_error:.3f}" for run in runs if run.value_error is not None)
    return f"| {METHODS[name].title} | {abs(apart):.2f} | {runs[0].start:.2f} | {left} | {errors} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="the first is drawn")
    parser.add_argument("--plot", type=Path, default=Path("optimality.png"))
    args, curves = parser.parse_args(argv), {}

    print("| Method | Target's KL to the optimum | Starting KL | Share left | Critic's error |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        reference = make_reference(Path(scratch, "reference"))
        for name in args.methods:
            runs = []
            for seed in args.seeds:
                saving = {"checkpoint_every": 0 if runs else EVERY, "keep_checkpoints": 100}
                result = train(
                    name, reference, Path(scratch, name, str(seed)), {"seed": seed, "train": saving}
                )
                runs.append(distance(name, reference, result.policy))
                curves[name] = curves.get(name) or curve(name, reference, result)
            print(table_row(name, reference, runs), flush=True)
    draw(curves, args.plot)


if __name__ == "__main__":
    main()
