"""A user's own NNX or Linen module trains, resumes and comes back, and a faulty one is refused."""

import functools
import json
import re
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core
from flax import linen as nn
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file
from support import PAIRS, ROOT, assert_equal, letters, parts_of, small_config, timeless_metrics
from talk import SETTINGS

import rlhf_jax
from rlhf_jax import Policy, UserError, from_flax
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.config.fields import override
from rlhf_jax.hf import tiny
from rlhf_jax.networks import ModelSettings, Networks
from rlhf_jax.parallel import sharding
from rlhf_jax.run.arguments import with_arguments
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import PolicyWeights, Sampler
from rlhf_jax.sampling.turns import sample_episodes

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 cannot import it with JAX 0.12.2

V, WIDTH, POSITIONS = 264, 16, 24
TOKENIZER = tiny.tokenizer()
PROMPTS = [row["prompt"] for row in PAIRS]
TOKENS = np.arange(10, 16)[None]


class Nnx(nnx.Module):
    """Has hidden states, a cache, dropout, a constant, and names that the library's own trees use."""

    def __init__(self, seed=0, sharpness=1.0, positions=POSITIONS):
        rngs = nnx.Rngs(seed)
        self.embed, self.sharpness = nnx.Embed(V, WIDTH, rngs=rngs), sharpness
        self.positions = nnx.Param(rngs.normal((positions, WIDTH)) / 4)
        self.head = nnx.List(nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(3))
        self.dropout, self.gain = nnx.Dropout(0.5, rngs=rngs), nnx.Variable(jnp.full(WIDTH, 2.0))
        self.lm_head = nnx.Linear(WIDTH, V, rngs=rngs)

    def attend(self, x, earlier, mask):
        query, key, value = self.head[0](x), self.head[1](earlier), self.head[2](earlier)
        scores = jnp.where(mask, self.sharpness * query @ key.mT, -1e9)
        hidden = self.gain * jnp.tanh(x + self.dropout(jax.nn.softmax(scores) @ value))
        return self.lm_head(hidden), hidden

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[jnp.arange(tokens.shape[1])]
        return self.attend(x, x, jnp.tri(tokens.shape[1], dtype=bool))

    def init_cache(self, batch, length):
        return jnp.zeros((batch, length, WIDTH))

    def decode(self, tokens, positions, cache):
        x = self.embed(tokens) + self.positions[positions]
        cache = cache.at[jnp.arange(len(x)), positions].set(x)
        logits, hidden = self.attend(
            x[:, None], cache, jnp.arange(cache.shape[1]) <= positions[:, None, None]
        )
        return (logits[:, 0], hidden[:, 0]), cache


class Linen(nn.Module):
    """Has only logits, and a matrix that is boxed for a mesh of the user's."""

    @nn.compact
    def __call__(self, tokens):
        table = self.param("positions", nn.initializers.normal(0.25), (POSITIONS, WIDTH))
        x = nn.Embed(V, WIDTH)(tokens) + table[: tokens.shape[1]]
        x += nn.MultiHeadAttention(2)(x, mask=nn.make_causal_mask(tokens))
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        return nn.Dense(V, kernel_init=boxed)(nn.LayerNorm()(x))


class Edited(nnx.Module):
    """A bigram model, whose logits pass through `edit`."""

    def __init__(self, edit, rows=V):
        self.table, self.edit = nnx.Param(np.zeros((rows, V), np.float32)), edit

    def __call__(self, tokens):
        return self.edit(jnp.take(self.table[...], tokens, axis=0))


@functools.cache
def linen_variables():
    return jax.jit(Linen().init)(jax.random.key(0), TOKENS)


@functools.cache
def model_of(kind):
    if kind == "linen":
        return from_flax(Linen(), TOKENIZER, linen_variables())
    return from_flax(Nnx(), TOKENIZER, cache=True, sharding_rules={r"lm_head\.kernel": ("fsdp", "tensor")})


def logits_of(kind, tokens, params=None):
    """Runs the user's module itself, on one row without padding."""
    if kind == "linen":
        return jax.jit(Linen().apply)(params or linen_variables(), np.array([tokens]))[0]
    module = Nnx()
    module.eval()
    nnx.update(module, params or {})
    return nnx.jit(Nnx.__call__)(module, np.array([tokens]))[0][0]


def logprobs_by_hand(kind, prompt, response, params=None):
    tokens = [*prompt, *response]
    logits = logits_of(kind, tokens + [0] * (POSITIONS - len(tokens)), params)
    logprobs = np.asarray(jax.nn.log_softmax(logits))
    return [logprobs[len(prompt) - 1 + i, token] for i, token in enumerate(response)]


def untrained_policy(kind):
    networks = Networks.of_policy(ModelSettings(module=model_of(kind)))
    return Policy(networks, {"base": networks.source.load()}, {})


def config_of(algorithm, devices=1, **overrides):
    settings = {
        "optimizer": {"learning_rate": 3e-2},
        "train": {"steps": 30, "batch_size": 16, "checkpoint_every": 27},
        "log": {"quiet": True, "tensorboard": False},
        "mesh": {"data": 1, "fsdp": devices},
    }
    if algorithm not in ("sft", "dpo", "kto", "ilql", "reward_model", "reader"):
        settings["generation"] = {"max_new_tokens": 4, "responses_per_prompt": 4}
    return rlhf_jax.load_config(algorithm=algorithm, **settings, **overrides)


def train(config, workdir, model, **arguments):
    data = {"train_data": PROMPTS, "validation_data": PROMPTS[:8], "rewards": letters}
    return rlhf_jax.train(config, workdir, model=model, **data | arguments)


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_sampled_and_measured_logprobs_are_the_modules_own(kind):
    """The prompts differ in length, responses stop early, and more of them wait than the cache has rows."""
    policy, prompts = untrained_policy(kind), [[5], [7, 8, 9, 10, 11]]
    settings = {"max_new_tokens": 8, "stop_tokens": tuple(range(200, 250))}
    sampled = policy.generate(prompts, responses_per_prompt=40, **settings)
    measured = policy.eval(prompts, sampled.tokens[:, -3:])
    assert len(set(sampled.mask.sum(-1).flat)) > 3
    for row, column in np.ndindex(2, 3):
        mask = sampled.mask[row, column - 3]
        expected = logprobs_by_hand(kind, prompts[row], sampled.tokens[row, column - 3][mask])
        np.testing.assert_allclose(sampled.logprobs[row, column - 3][mask], expected, atol=1e-4)
        np.testing.assert_allclose(measured.logprobs[row, column][: mask.sum()], expected, atol=1e-4)


@pytest.mark.slow
def test_beams_keep_their_own_caches():
    prompts = [[5], [7, 8, 9]]
    best = untrained_policy("nnx").generate(prompts, responses_per_prompt=2, beams=3, max_new_tokens=5)
    for row, column in np.ndindex(2, 2):
        expected = logprobs_by_hand("nnx", prompts[row], best.tokens[row, column])
        np.testing.assert_allclose(best.logprobs[row, column], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "algorithm", "devices"),
    [("nnx", "ppo", 1), ("nnx", "grpo", 4), ("linen", "ppo", 4), ("linen", "grpo", 1)],
)
def test_a_module_learns_comes_back_and_resumes_exactly(tmp_path, kind, algorithm, devices):
    config, workdir = config_of(algorithm, devices), tmp_path / "unbroken"
    result = train(config, workdir, model_of(kind))
    assert result.summary["after"]["reward"] > 3 * result.summary["before"]["reward"] > 0
    assert (workdir / "report.html").exists()
    largest = max(jax.tree.leaves(result.state.opt_state), key=jnp.size)
    assert largest.addressable_shards[0].data.size == largest.size // devices

    given = linen_variables() if kind == "linen" else nnx.state(Nnx(), nnx.Param)
    assert jax.tree.structure(result.params) == jax.tree.structure(given)
    params = jax.device_get(result.params)
    plain = nn.unbox(params) if kind == "linen" else nnx.to_pure_dict(params)
    by_path = {".".join(map(str, path)): x for path, x in flatten_dict(plain).items()}
    assert_equal(load_file(workdir / "export" / "model.safetensors"), by_path)
    measured = result.policy.eval([[5, 6]], [[[70, 71]]])
    np.testing.assert_allclose(
        measured.logprobs[0, 0], logprobs_by_hand(kind, [5, 6], [70, 71], params), 1e-4
    )
    np.testing.assert_allclose(measured.ref_logprobs[0, 0], logprobs_by_hand(kind, [5, 6], [70, 71]), 1e-4)

    shutil.copytree(workdir, tmp_path / "resumed", ignore=shutil.ignore_patterns("30", "export*"))
    steps = []
    resumed = train(
        config, tmp_path / "resumed", model_of(kind), on_step=lambda x, _: steps.append(x["step"])
    )
    assert steps == [28, 29, 30]
    assert timeless_metrics(resumed.workdir) == timeless_metrics(workdir)
    assert_equal(resumed.params, params)


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    arguments = {"train_data": rows, "validation_data": rows[:8]}
    result = rlhf_jax.train(
        config_of("sft"), tmp_path_factory.mktemp("sft"), model=model_of("nnx"), **arguments
    )
    return result, arguments


def test_sft_learns_and_its_workdir_is_evaluated(sft):
    result, arguments = sft
    assert result.summary["after"]["loss"] < result.summary["before"]["loss"] / 2
    metrics = rlhf_jax.evaluate(result.workdir, model=model_of("nnx"), **arguments)
    assert metrics["loss"] == pytest.approx(result.summary["after"]["loss"])
    assert rlhf_jax.plan(config_of("sft"), model=model_of("nnx"), **arguments)["phases"]["update"]
    record = json.loads((result.workdir / "config.json").read_text())
    assert record["config"]["model"]["module"] == "<FlaxModule>"
    exported = from_flax(Edited(jnp.tanh), result.workdir / "export", max_length=8).tokenizer
    assert exported.get_vocab() == TOKENIZER.get_vocab()


def test_a_run_resumes_only_with_the_same_module(sft):
    result, arguments = sft
    for config in config_of("sft"), rlhf_jax.load_config(result.workdir):
        with pytest.raises(UserError, match=r"Give it in Python, as `model=rlhf_jax\.from_flax"):
            rlhf_jax.train(config, result.workdir, **arguments)
    rules = {r"lm_head\.kernel": ("fsdp", "tensor")}
    same, *others = (
        from_flax(module, TOKENIZER, max_length=POSITIONS, sharding_rules=rules)
        for module in (Nnx(), Nnx(seed=1), Nnx(sharpness=2.0))
    )
    assert rlhf_jax.train(config_of("sft"), result.workdir, model=same, **arguments).summary == result.summary
    for model in others:
        with pytest.raises(UserError, match=r"the contents of model\.name differ"):
            rlhf_jax.train(config_of("sft"), result.workdir, model=model, **arguments)


@pytest.mark.slow
def test_dpo_learns_from_bare_frozen_parameters(tmp_path):
    params = core.freeze(linen_variables()["params"])
    model = from_flax(Linen(), TOKENIZER, params, max_length=POSITIONS)
    result = rlhf_jax.train(config_of("dpo"), tmp_path, model=model, train_data=PAIRS, validation_data=PAIRS)
    assert result.summary["after"]["loss"] < result.summary["before"]["loss"] / 2
    assert jax.tree.structure(result.params) == jax.tree.structure(params)


@pytest.mark.slow
def test_an_outside_algorithm_learns(tmp_path):
    result = train(config_of(f"{ROOT}/examples/reinforce_pp.py:reinforce_pp"), tmp_path, model_of("linen"))
    assert result.summary["after"]["reward"] > 2 * result.summary["before"]["reward"]


@pytest.mark.slow
def test_episodes_keep_their_caches_while_they_wait_for_an_answer(capsys):
    model = from_flax(Nnx(positions=256), TOKENIZER, max_length=256, cache=True)
    config = small_config("grpo", model={"trained_blocks": None})
    override(config, SETTINGS | {"log.quiet": False})
    rlhf_jax.check(config, model=model, train_data=PAIRS)
    gap = re.search(r"log-probs differ by (\S+) nats", capsys.readouterr().out)[1]
    assert float(gap) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_tool_result_reaches_the_modules_cache(kind):
    class Tool:
        def __init__(self):
            self.results, self.pending = {2: list(range(60, 69))}, {}

        def submit(self, number, ids, stopped):
            self.pending[number] = self.results.pop(number, None)

        def answers(self):
            return self.pending

    policy, prompts = untrained_policy(kind), [[5, 6, 7], [8, 9]]
    start = jax.device_get(Sequences.from_lists(prompts, [[[], []], [[40, 41], [42]]], prompt_length=20))
    sampler = Sampler(policy.networks.model, Sampling(18, stop_tokens=tuple(range(130))))
    weights = PolicyWeights(policy.networks.source.load())
    sampled = sample_episodes(sampler, weights, start, np.arange(2), jax.random.key(0), Tool())
    s = sampled.sequences
    response, actions = (x[1, 0][s.response_mask[1, 0]] for x in (s.response, s.action_mask))
    assert (~actions).sum() == 2 + 9 and actions[-1]
    expected = np.where(actions, logprobs_by_hand(kind, prompts[1], response), 0)
    np.testing.assert_allclose(sampled.logprobs[1, 0, : len(response)], expected, atol=1e-4)


@pytest.mark.slow
def test_the_example_learns(one_device, tmp_path):
    module, result = runpy.run_path(ROOT / "examples" / "flax_model.py")["main"](tmp_path)
    assert result.summary["before"]["reward"] < 0.2 < 0.7 < result.summary["after"]["reward"]
    last = nnx.jit(type(module).__call__)(module, np.array([TOKENIZER.encode("2 + 2 =")]))[0, -1]
    assert TOKENIZER.decode(int(last.argmax())).isdecimal()


def test_rules_shard_what_they_match_and_other_large_matrices_go_over_fsdp():
    with jax.set_mesh(sharding.make_mesh(1, 2, 2)):
        shapes = sharding.abstract(model_of("nnx").params)["module"]
    specs = {name: jax.tree.leaves(x)[0].sharding.spec for name, x in shapes.items()}
    assert specs["lm_head.kernel"] == jax.P("fsdp", "tensor")
    assert specs["embed.embedding"] == jax.P("fsdp")
    assert specs["head.0.kernel"] == specs["lm_head.bias"] == jax.P()


def test_the_users_module_is_not_changed():
    module = Nnx()
    from_flax(module, TOKENIZER, max_length=POSITIONS)
    assert not module.dropout.deterministic


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_rows_beyond_a_table_of_positions_are_refused(tmp_path, kind):
    config = config_of("grpo", **{"generation.max_new_tokens": 20})
    with pytest.raises(UserError, match=f"do not fit the model's {POSITIONS} positions"):
        train(config, tmp_path, model_of(kind))


class SharedPosition(Nnx):
    def decode(self, tokens, positions, cache):
        return super().decode(tokens, jnp.full_like(positions, positions[0]), cache)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Edited(lambda x: x + x[:, -1:]), {}, "Edited is not causal"),
        (lambda: Edited(lambda x: x - x.mean(0)), {}, "depend on the other rows"),
        (lambda: Edited(lambda x: x[:, -1]), {}, r"returned \(7, 264\) for tokens of shape \(7, 8\)"),
        (lambda: Edited(lambda x: {"logits": x}), {}, "returned dict for tokens"),
        (lambda: Edited(lambda x: x[..., :200]), {}, "ids up to 263, but Edited gives only 200"),
        (lambda: Edited(jnp.tanh, rows=262), {}, "a row for each of the 264 ids"),
        (lambda: Edited(jnp.tanh), {"cache": True}, "has no attribute 'init_cache'"),
        (lambda: Edited(jnp.tanh), {"tokenizer": tiny.tokenizer(size=20)}, "with an EOS token"),
        (lambda: Edited(jnp.tanh), {"sharding_rules": {"tables": ()}}, "matches none of table"),
        (lambda: Edited(jnp.tanh), {"sharding_rules": {"table": ("model",)}}, "'fsdp' and 'tensor'"),
        (Linen, {}, "It got a Linen without them"),
        (SharedPosition, {"cache": True, "max_length": POSITIONS}, "decode disagrees"),
        (Nnx, {"max_length": 30}, f"cannot read more than {POSITIONS} tokens"),
    ],
)
def test_a_faulty_module_is_refused(make, options, message):
    with pytest.raises(UserError, match=message):
        from_flax(make(), **{"tokenizer": TOKENIZER} | options)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "message"),
    [
        ("grpo", {"model.lora_rank": 4}, "does not support model.lora_rank"),
        ("grpo", {"export.dtype": "bfloat16"}, "export.dtype = 'float32'"),
        ("ppo", {"critic": {"name": "tiny-random:gpt2", "trunk": "separate"}}, "support critic.name"),
        ("nlpo", {}, "NLPO needs a Hugging Face checkpoint"),
        ("ilql", {}, "ILQL needs"),
        ("reward_model", {}, "A reward model needs"),
    ],
)
def test_what_needs_a_checkpoint_is_refused_by_name(algorithm, overrides, message):
    with pytest.raises(UserError, match=message):
        rlhf_jax.check(config_of(algorithm, **overrides), model=model_of("nnx"), train_data=PAIRS)


def test_a_bare_module_is_refused():
    with pytest.raises(UserError, match="is a Nnx, which is not what `from_flax` returns"):
        rlhf_jax.train(config_of("sft"), model=Nnx(), train_data=PAIRS)


def test_the_old_logprobs_of_a_16_bit_module_are_not_the_samplers():
    """They would differ from the training pass's by rounding, which PPO takes for a change of the policy."""
    for dtype in (jnp.float32, jnp.bfloat16):
        model = from_flax(Edited(lambda logits, dtype=dtype: logits.astype(dtype)), TOKENIZER)
        config, _ = with_arguments(config_of("grpo"), {"model": model, "rewards": letters})
        with parts_of(config, PROMPTS) as p:
            assert p.collect(count=4).batch.logprobs_from_sampler == (dtype == jnp.float32)
