"""The `Algorithm` record: offline methods, frozen roles and own arrays from outside, and its mistakes."""

import ast
import dataclasses
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rlhf_jax.rl.offline import mean_terms
from rlhf_jax.rl.online import terms_of
from rlhf_jax.rl.rollouts import Rollouts
from support import PAIRS, PROMPTS, ROOT, SMALL, lines, small_config

import rlhf_jax
from rlhf_jax import Algorithm, Policy, Term, UpdateSettings, UserError
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.arrays.batch import prompt_mean, response_mean, token_mean
from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.core.update import gradients
from rlhf_jax.logprobs import k3
from rlhf_jax.run.prepare import make_method, set_up
from rlhf_jax.run.session import session
from rlhf_jax.settings import setting

STUDENT, TEACHER = "tiny-random:gpt2", "tiny-random:llama"


@dataclass(frozen=True)
class Imitation:
    teacher: str = setting(TEACHER, location=True)


def gap(now, batch):
    """A term with one value per pair, of an array of the algorithm's own."""
    return ((now.logprobs - batch.extras["teacher"]).sum(-1) ** 2).sum(-1)


IMITATION = Algorithm(
    "imitation",
    lambda _: {"gap": Term(gap, 0.5, rlhf_jax.prompt_mean)},
    Imitation,
    data="pairs",
    measure=lambda now, batch, _: batch.replace(extras={"teacher": now.logprobs_of("teacher")}),
    frozen_roles=lambda settings: {"teacher": settings.teacher},
)


def config_of(algorithm, **overrides):
    fields = {name: SMALL[name] for name in ("train", "log", "mesh")} | {"model.name": STUDENT}
    return override(base_config(algorithm), fields | overrides)


@pytest.mark.slow
def test_an_offline_algorithm_with_a_teacher_trains_and_validates_on_its_terms(tmp_path):
    config = config_of(IMITATION, optimizer={"learning_rate": 1e-3}, **{"train.microbatch_size": 1})
    result = rlhf_jax.train(config, tmp_path, train_data=PAIRS[:4], validation_data=PAIRS[:4])
    encode = result.policy.tokenizer.encode
    responses = [[encode(row[side] + "<eos>") for side in ("chosen", "rejected")] for row in PAIRS[:4]]
    student, teacher = (
        Policy.from_pretrained(name)
        .eval([x["prompt"] for x in PAIRS[:4]], responses, temperature=1.0)
        .logprobs
        for name in (STUDENT, TEACHER)
    )
    expected = ((student - teacher).sum(-1) ** 2).sum(-1).mean()
    assert result.summary["before"]["loss/gap"] == pytest.approx(expected, rel=1e-3)
    assert result.summary["before"]["loss"] == pytest.approx(
        lines(tmp_path / "metrics.jsonl")[0]["loss"], rel=1e-3
    )
    assert result.summary["after"]["loss"] < result.summary["before"]["loss"]
    config.imitation.teacher = "tiny-random:qwen2"
    with pytest.raises(UserError, match="the contents of teacher differ"):
        rlhf_jax.train(config, tmp_path, train_data=PAIRS[:4], validation_data=PAIRS[:4])


def test_the_memory_plan_counts_a_frozen_role_and_extra_arrays():
    def memory(measure):
        with session(
            config := config_of(
                dataclasses.replace(IMITATION, measure=measure), **{"data.max_prompt_length": 8}
            )
        ):
            found = set_up(config, {}).memory
            return found.roles, found.phases()["update"].total

    roles, with_logits = memory(
        lambda now, batch, _: batch.replace(extras={"all": now.raw_logits(now.hidden())})
    )
    weights = jax.tree.leaves(rlhf_jax.functional.load(TEACHER)[1])
    assert roles["frozen teacher"] == sum(x.nbytes for x in weights)
    assert with_logits - memory(None)[1] == 4 * 2 * 256 * 264 * 4  # pairs, sides, tokens, vocabulary, bytes


def online_config(advantages, terms=(), **fields):
    algorithm = Algorithm("mine", lambda _: dict(terms), advantages=advantages, **fields)
    return config_of(algorithm, generation=SMALL["generation"], reward=SMALL["reward"])


def first_step(config):
    setup = set_up(config, {"train": PROMPTS})
    method, (frozen, trained, _) = make_method(setup), setup.networks.load(0)
    state = rlhf_jax.rl.method.State(0, trained, None, method.carry(trained), 0, None)
    rows = setup.data.splits["train"].batch(range(4))
    return method, frozen, state, method.collect(frozen, state, rows, jax.random.key(0))


def collect(config):
    with session(config):
        return first_step(config)[-1]


def test_a_step_of_collection_can_be_replaced():
    class ByLength(Rollouts):
        def score(self, completions, width, step):
            scores, parts = super().score(completions, width, step)
            return dataclasses.replace(scores, sequence=np.float32([len(x) for x in completions.ids])), parts

    batch = collect(
        online_config(lambda batch, *_: batch.replace(advantages=batch.scores), rollouts=ByLength)
    ).batch
    np.testing.assert_array_equal(batch.advantages, batch.mask.sum(-1))


def test_advantages_that_are_not_in_a_batch_are_refused():
    with pytest.raises(UserError, match=r"must return batch\.replace\(advantages=\.\.\.\).*\(4, 2\)"):
        collect(online_config(lambda batch, *_: batch.scores))


def scores_as_advantages(batch, *_):
    return batch.replace(advantages=batch.scores)


def test_a_metric_of_the_advantages_cannot_replace_one_of_the_library():
    with pytest.raises(UserError, match="logs `reward`, a name that is taken"):
        collect(online_config(lambda batch, *_: (scores_as_advantages(batch), {"reward": 1.0})))


def test_terms_and_measure_see_whole_groups_even_in_microbatches_of_one():
    def measure(now, batch, _):
        return batch.replace(extras={"group": jnp.full(batch.finished.shape, batch.mask.shape[1])})

    terms = {"group": Term(lambda now, batch: jnp.full(batch.mask.shape, float(batch.mask.shape[1])))}
    sizes = {"train.microbatch_size": 1, "train.rollout_microbatch_size": 1}
    with session(config := override(online_config(scores_as_advantages, terms, measure=measure), sizes)):
        method, frozen, state, batch = first_step(config)
        metrics = jax.jit(lambda: gradients(method, frozen, state.trained, batch.batch, 1)[1])()
    assert (batch.batch.extras["group"] == 2).all() and metrics["loss/group"] == pytest.approx(2)


@pytest.mark.parametrize(("weights", "axes"), [(token_mean, ()), (response_mean, 2), (prompt_mean, (1, 2))])
def test_the_kl_in_the_loss_has_the_shape_of_the_policy_term(weights, axes):
    mask = np.arange(3) < np.array([[1, 3], [2, 2]])[..., None]
    batch = SimpleNamespace(mask=mask, ref_logprobs=np.full(mask.shape, -2.0))
    algorithm = Algorithm("mine", lambda _: {"policy": Term(print, weights=weights)}, advantages=print)
    term = terms_of(dataclasses.replace(algorithm, kl_in_loss=True), None, KLPenalty(0.1, k3))["kl"]
    found = term.fn(SimpleNamespace(logprobs=np.full(mask.shape, -1.0)), batch) * weights(batch)
    np.testing.assert_allclose(found, (np.exp(-1) * mask).sum(axes) * weights(batch), rtol=1e-6)


def test_a_term_called_kl_is_not_replaced_by_kl_in_loss():
    algorithm = Algorithm("mine", lambda _: {"kl": Term(print)}, advantages=print, kl_in_loss=True)
    with pytest.raises(UserError, match="a term `kl` as well as kl_in_loss"):
        terms_of(algorithm, None, KLPenalty())


def test_the_default_validation_uses_the_weights_and_checks_the_shapes():
    batch, values = SimpleNamespace(), np.float32([[1, 5], [np.nan, 2]])
    term = Term(lambda now, _: now, 2.0, lambda _: np.float32([[0.1, 0.3], [0, 0.6]]))
    validation = mean_terms({"mine": term})
    found = validation.summarize(validation.weigh(batch, validation.measure(values, batch)))
    assert found["loss"].value == pytest.approx(2 * (0.1 + 1.5 + 1.2))
    with pytest.raises(UserError, match=r"gave loss/mine of shape \(2,\)"):
        validation.measure(values[0], batch)


def test_a_renamed_algorithm_has_a_section_of_that_name():
    assert base_config(dataclasses.replace(ALGORITHMS["grpo"], name="mine")).mine.reduction == "dapo"


def test_only_training_imports_the_advantage_estimator():
    config = small_config(**{"ppo.advantage_estimator": "gone.py:estimator"})
    with session(config):
        setup = set_up(config, {})
        with pytest.raises(UserError, match=r"gone\.py"):
            make_method(setup)


@dataclass(frozen=True)
class Required(UpdateSettings):
    names: list = dataclasses.field(default_factory=list)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "reinforce++"}, "cannot be 'reinforce"),
        ({"name": "train"}, "already has `train`"),
        ({"name": "ppo"}, "already has `ppo`"),
        ({"advantages": None}, "needs either `advantages`"),
        ({"data": "pairs"}, "needs either `advantages`"),
        ({"data": "triples"}, "Choose one of: prompts"),
        ({"settings": Imitation}, "must extend rlhf_jax.UpdateSettings"),
        ({"settings": UpdateSettings()}, "not an instance"),
        ({"settings": Required}, "Required.names needs a default"),
    ],
)
def test_a_record_that_cannot_work_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        base_config(Algorithm(**{"name": "mine", "terms": dict, "advantages": print} | fields))


def test_a_section_comes_and_goes_with_its_algorithm_but_no_setting_is_dropped():
    config = override(base_config(), {"algorithm": IMITATION})
    assert config.imitation.teacher == TEACHER and "imitation" not in override(config, {"algorithm": "dpo"})
    config = override(base_config(), {"imitation.teacher": "other", "algorithm": IMITATION})
    with pytest.raises(UserError, match="`imitation` has settings, but the algorithm 'dpo'"):
        override(config, {"algorithm": "dpo"})


def test_an_edited_algorithm_file_is_read_again(tmp_path):
    for name in ("first", "second"):
        (tmp_path / "a.py").write_text(
            f"import rlhf_jax\nmine = rlhf_jax.Algorithm({name!r}, dict, advantages=print)"
        )
        assert base_config(f"{tmp_path}/a.py:mine")[name].epochs == 1


def test_no_shared_code_asks_which_algorithm_is_running():
    """The reward "reader" and the reduction "grpo" in `losses` share their names with algorithms."""
    names, found = set(ALGORITHMS), []
    for path in (ROOT / "rlhf_jax").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and path.parent.name not in ("algorithms", "losses"):
                constants = {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)}
                found += [(path.name, name) for name in constants & names]
    assert set(found) <= {("task.py", "reader"), ("migrations.py", "reward_model")}  # of a stored record
