"""The `Algorithm` record: offline methods, frozen roles and own arrays from outside, and its mistakes."""

import ast
import dataclasses
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PAIRS, ROOT, SMALL, grads_of, lines, parts_of, small_config

import rlhf_jax
from rlhf_jax import Algorithm, Policy, Term, UpdateSettings, UserError
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.arrays.batch import Batch, Sequences, prompt_mean, response_mean, token_mean
from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.core.roles import Roles
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.evaluation.forward import forward_evaluator
from rlhf_jax.logprobs import k3
from rlhf_jax.run.prepare import set_up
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
            estimate = set_up(config, {}, "inspect").memory
            return estimate.roles, estimate.phases()["update"].total

    roles, with_logits = memory(
        lambda now, batch, _: batch.replace(extras={"all": now.raw_logits(now.hidden())})
    )
    weights = jax.tree.leaves(rlhf_jax.functional.load(TEACHER)[1])
    assert roles["frozen teacher"] == sum(x.nbytes for x in weights)
    assert with_logits - memory(None)[1] == 4 * 2 * 256 * 264 * 4  # pairs, sides, tokens, vocabulary, bytes


def online_config(advantages, terms=(), **fields):
    algorithm = Algorithm("mine", lambda _: dict(terms), advantages=advantages, **fields)
    return config_of(algorithm, generation=SMALL["generation"], reward=SMALL["reward"])


def scores_as_advantages(batch, *_):
    return batch.replace(advantages=batch.scores)


def collect(config):
    with parts_of(config) as p:
        return p.collect()


def test_the_advantages_get_the_scores_of_the_rewards():
    def length(completion_ids, **_):
        return list(map(len, completion_ids))

    batch = collect(override(online_config(scores_as_advantages), {"reward.functions": (length,)})).batch
    np.testing.assert_array_equal(batch.advantages, batch.mask.sum(-1))


def test_advantages_that_are_not_in_a_batch_are_refused():
    with pytest.raises(UserError, match=r"must return batch\.replace\(advantages=\.\.\.\).*\(4, 2\)"):
        collect(online_config(lambda batch, *_: batch.scores))


def test_a_metric_of_the_advantages_cannot_replace_one_of_the_library():
    with pytest.raises(UserError, match="logs `reward`, a name that is taken"):
        collect(online_config(lambda batch, *_: (scores_as_advantages(batch), {"reward": 1.0})))


def test_terms_and_measure_see_whole_groups_even_in_microbatches_of_one():
    def measure(now, batch, _):
        return batch.replace(extras={"group": jnp.full(batch.finished.shape, batch.mask.shape[1])})

    terms = {"group": Term(lambda now, batch: jnp.full(batch.mask.shape, float(batch.mask.shape[1])))}
    sizes = {"train.microbatch_size": 1, "train.rollout_microbatch_size": 1}
    with parts_of(override(online_config(scores_as_advantages, terms, measure=measure), sizes)) as p:
        batch = p.collect().batch
        _, metrics = grads_of(p, p.state.trained, batch, microbatch_size=1)
    assert (batch.extras["group"] == 2).all() and metrics["loss/group"] == pytest.approx(2)


def test_a_users_hook_in_a_shipped_algorithm_gets_settings_that_it_can_branch_on():
    def prepare(trainer, frozen, trained, batch):
        def is_small(now, part, settings):
            return jnp.full(part.mask.shape[:2], 1 if settings.beta < 1 else 0)

        return batch.replace(extras={"is_small": trainer.map(is_small, frozen, trained, batch)})

    algorithm = dataclasses.replace(ALGORITHMS["dpo"], prepare=prepare)
    with parts_of(config_of(algorithm), PAIRS) as p:
        assert p.collect().batch.extras["is_small"].all()


def terms_of(algorithm, kl):
    return Trainer(algorithm=algorithm, settings=UpdateSettings(), roles=Roles({}), kl=kl).terms


@pytest.mark.parametrize(("weights", "axes"), [(token_mean, ()), (response_mean, 2), (prompt_mean, (1, 2))])
def test_the_kl_in_the_loss_has_the_shape_of_the_policy_term(weights, axes):
    mask = np.arange(3) < np.array([[1, 3], [2, 2]])[..., None]
    batch = SimpleNamespace(mask=mask, ref_logprobs=np.full(mask.shape, -2.0))
    algorithm = Algorithm("mine", lambda _: {"policy": Term(print, weights=weights)}, advantages=print)
    term = terms_of(dataclasses.replace(algorithm, kl_in_loss=True), KLPenalty(0.1, k3))["kl"]
    penalties = term.fn(SimpleNamespace(logprobs=np.full(mask.shape, -1.0)), batch) * weights(batch)
    np.testing.assert_allclose(penalties, (np.exp(-1) * mask).sum(axes) * weights(batch), rtol=1e-6)


def test_a_term_called_kl_is_not_replaced_by_kl_in_loss():
    algorithm = Algorithm("mine", lambda _: {"kl": Term(print)}, advantages=print, kl_in_loss=True)
    with pytest.raises(UserError, match="a term `kl` as well as kl_in_loss"):
        terms_of(algorithm, KLPenalty())


def test_the_default_validation_uses_the_weights_and_checks_the_shapes():
    def validate(values):
        """The forward pass gives `values`, and the algorithm's one term returns them."""
        term = Term(lambda now, _: now, 2.0, lambda _: np.float32([[0.1, 0.3], [0, 0.6]]))
        algorithm = Algorithm("mine", lambda _: {"mine": term}, data="pairs")
        trainer = Trainer(algorithm=algorithm, settings=None, roles=Roles({}, lambda *_: values))
        evaluator, rows = forward_evaluator(trainer), Batch([], [], None, Sequences.blank(2, 1, 2, 1), {})
        return evaluator.summarize(evaluator.measure({}, {}, rows, 0))

    values = np.float32([[1, 5], [np.nan, 2]])
    assert validate(values)["loss"].value == pytest.approx(2 * (0.1 + 1.5 + 1.2))
    with pytest.raises(UserError, match=r"gave loss/mine of shape \(2,\)"):
        validate(values[0])


def test_a_renamed_algorithm_has_a_section_of_that_name():
    assert base_config(dataclasses.replace(ALGORITHMS["grpo"], name="mine")).mine.reduction == "dapo"


def test_only_training_imports_the_advantage_estimator():
    config = small_config(**{"ppo.advantage_estimator": "gone.py:estimator"})
    with session(config):
        set_up(config, {}, "inspect")
        with pytest.raises(UserError, match=r"gone\.py"):
            set_up(config, {}, "train")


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
    """The reduction "grpo" in `losses.py` only shares its name with an algorithm."""
    names, comparisons = set(ALGORITHMS), set()
    for path in (ROOT / "rlhf_jax").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and path.parent.name != "algorithms":
                constants = {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)}
                comparisons |= {(path.name, name) for name in constants & names}
    assert comparisons <= {
        ("losses.py", "grpo"),
        ("rewriter.py", "reader"),  # the reward of that name
        ("checks.py", "reader"),  # that reward, and the config section
        ("checks.py", "nlpo"),  # the config section
        ("migrations.py", "reward_model"),  # of a stored record
    }
