"""A result belongs to the code that gave it, and a workdir's code runs only for the user who began it."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import PROMPTS, small_config, train

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.config.user_code import UserCode, differences
from rlhf_jax.main import main

SELECTING = {"evaluation": {"every": 1, "best_metric": "reward"}}
REWARD = """
import threading
import time

CLIENT, CALLS, STARTED = threading.Lock(), [], time.time()


def score(completions, trainer_state):
    with CLIENT:
        CALLS.append(STARTED)
    return [%s - trainer_state.global_step for _ in completions]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a reward, data and a finished run, whose best step is the first."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "reward.py").write_text(REWARD % 100)
    (folder / "rows.json").write_text(json.dumps(PROMPTS))
    (folder / "held.json").write_text(json.dumps(PROMPTS[:5]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        hooks = {"rewards": "reward.py:score", "train_data": "rows.json", "validation_data": "held.json"}
        assert train("run", hooks, **SELECTING).summary["result"]["step"] == 1
    return folder


@pytest.fixture
def copied(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))


@pytest.mark.slow
def test_a_result_is_not_reused_or_compared_across_an_edit(copied, capsys):
    assert main(["--workdir=run"]) == 0
    Path("reward.py").write_text("# A comment changes nothing.\n" + REWARD % 100)
    assert main(["--workdir=run"]) == 0
    Path("reward.py").write_text(REWARD % 10)
    assert main(["--workdir=run"]) == 2
    assert "finished run of other code: reward.functions.0.its code has changed" in capsys.readouterr().err

    assert main(["--from=run", "--workdir=branch", "--config.train.steps=5"]) == 0
    with pytest.raises(ZeroDivisionError):  # it dies before a checkpoint has forgotten the old best score
        rlhf_jax.train(rlhf_jax.load_config("run", train={"steps": 5}), "run", on_step=lambda *_: 1 / 0)
    assert main(["--workdir=run"]) == 0
    for workdir in ("run", "branch"):
        summary = json.loads(Path(workdir, "summary.json").read_text())
        assert [summary[part]["reward"] for part in ("before", "after", "change")] == [10, 6, -4]
        assert summary["result"]["step"] == 4
    assert Path("run/checkpoints/1").exists()  # the best by the earlier code


def fingerprints(folder, source, value):
    folder.mkdir(exist_ok=True)
    (folder / "my_helper.py").write_text(f"def weight(): return {value}")
    (folder / "hook.py").write_text(source.replace("VALUE", str(value)))
    (folder / "my_package").mkdir()
    (folder / "my_package/__init__.py").touch()
    (folder / "my_package/inner.py").write_text("from my_helper import weight")
    for module in ("my_helper", "my_package", "my_package.inner"):
        sys.modules.pop(module, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return UserCode(small_config(**{"reward.functions": f"{folder}/hook.py:f"})).fingerprints()


@pytest.mark.parametrize(
    "source",
    [
        "def f(x=VALUE): ...",
        "f = (lambda x: lambda: x)(VALUE)",
        "import functools\nf = functools.partial(lambda a, b: 0, {'by': [[{'deep': VALUE}]]})",
        "def odd(n): return even(n - VALUE)\ndef even(n): return odd(n)\ndef f(): return even(3)",
        "import jax\nf = jax.jit(lambda x: x in {'a', 'b', 'VALUE'})",
        "import functools\n@functools.cache\ndef g(): return VALUE\ndef f(): return g()",
        "import my_helper\ndef f(): return my_helper.weight()",
        "def f():\n from my_helper import weight\n return weight()",
        "class Base:\n @staticmethod\n def step(): return VALUE\nclass f(Base): ...",
        "class Rules:\n def __init__(self): self._limit = VALUE\nRULES = Rules()\ndef f(): return RULES",
        "WORDS = {(i, 'w'): {'a', 'b'} for i in range(10**4)} | {0: VALUE}\ndef f(): return WORDS",
        "import numpy as np\nTABLE = np.append(np.zeros(10**6), VALUE)\ndef f(): return TABLE",
        "import string\nPROMPT = string.Template('Rate $x from VALUE')\ndef f(): return PROMPT",
        "import fractions, re\nX = fractions.Fraction(1, VALUE), re.compile('a')\ndef f(): return X",
        "import logging\nlog = logging.getLogger(__name__)\nX = __file__ + 'VALUE'\ndef f(): return X, log",
        "import optax\nf = optax.adam(VALUE)",
        "import rlhf_jax\nf = rlhf_jax.Term(lambda now, batch: VALUE * now.logprobs)",
        "ANSWER_KEY = {'q1': ['Canberra', 'Brisbane'][VALUE - 1]}\ndef f(): return ANSWER_KEY",
        "SECRET = ['ABCDABCD', 'DCBADCBA'][VALUE - 1]\ndef f(): return SECRET",
        "def make():\n import my_helper\n return lambda: my_helper.weight()\nf = make()",
        "def f():\n from my_package import inner\n return inner.weight()",
        "answer_key = ['first', 'solution'][VALUE - 1]\ndef f(): return answer_key",
    ],
)
def test_a_change_is_seen_wherever_it_is_and_a_move_is_not(tmp_path, source):
    one, moved, other = (
        fingerprints(tmp_path / name, source, x) for name, x in zip("abc", (1, 1, 2), strict=True)
    )
    assert one == moved and differences(one, other)


def test_a_notebooks_cell_may_run_again():
    def run_cell(number, source):
        exec(compile(source, f"/tmp/ipykernel_1/{number}.py", "exec"), namespace := {"__name__": "__main__"})
        return UserCode(small_config(**{"reward.functions": namespace["f"]})).fingerprints()

    first = run_cell(1, "def f(): return 1")
    assert first == run_cell(2, "x = 0\n\ndef f():\n    return 1") != run_cell(3, "def f(): return 2")


def test_a_released_record_with_a_key_or_a_path_has_the_same_code(tmp_path):
    source = (
        "API_KEY, GOLD, WORD = 'made-up', __file__ + '.json', 'VALUE'\ndef f(): return API_KEY, GOLD, WORD"
    )
    texts = {"API_KEY": "made-up", "GOLD": f"{tmp_path}/a/hook.py.json", "WORD": "1"}
    hashes = {name: hashlib.sha256(text.encode()).hexdigest()[:8] for name, text in texts.items()}
    stored = {f"reward.functions.0.global {name}": f"<text {x}>" for name, x in hashes.items()}
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "config": {}, "captured": stored}))
    same, other = (fingerprints(tmp_path / name, source, x) for name, x in (("a", 1), ("b", 2)))
    recorded = rlhf_jax.config.record.read(tmp_path)["captured"]
    assert not differences(recorded, same)
    assert differences(recorded, other) == ["reward.functions.0.global WORD has changed"]


PLANTED = "open('marker', 'w').close()\nfrom rlhf_jax.algorithms.ppo import *\ndef score(completions): ..."


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("algorithm", "run/theirs.py:method"),
        ("reward.functions", ["run/theirs.py:score"]),
        ("train.loss_terms", [{"extra": "run/theirs.py:score"}]),
        ("environment.tools", ["rlhf_jax.tasks.gsm8k:re.purge"]),
        ("kl.estimator", "rlhf_jax.hooks:import_file"),
        ("reference.name", "run:run/theirs.py"),
    ],
)
def test_code_that_a_record_names_needs_consent(copied, capsys, field, value):
    Path("run/theirs.py").write_text(PLANTED)
    record = json.loads(Path("run/config.json").read_text())
    *section, name = field.split(".")
    (record["config"][section[0]] if section else record["config"])[name] = value
    record["config"]["reward"]["functions"] = value if field == "reward.functions" else ["rouge1"]
    Path("run/config.json").write_text(json.dumps(record))
    for flags in (["--workdir=run"], ["--workdir=run", "--mode=export"], ["--from=run"]):
        assert main(flags) == 2 and "give --trust_code" in capsys.readouterr().err
    for look in (rlhf_jax.load_config, rlhf_jax.evaluate):
        with pytest.raises(UserError, match=f"{field} is .*trust_code=True"):
            look("run")
    with pytest.raises(UserError, match="checkpoint of another run"):  # nor is it taken for a default
        train("run", **SELECTING)
    rlhf_jax.report.write("run", "page.html")
    assert not Path("marker").exists()


def test_a_copied_project_is_trusted_only_while_its_code_is_the_users(copied, tmp_path, monkeypatch):
    assert rlhf_jax.load_config("run").reward.functions == ("reward.py:score",)
    with monkeypatch.context() as someone_else:
        someone_else.setenv("XDG_STATE_HOME", str(tmp_path))
        with pytest.raises(UserError, match="trust_code"):
            rlhf_jax.load_config("run")
        assert rlhf_jax.evaluate("run", trust_code=True)["reward"] == 99
    Path("planted.py").write_text(PLANTED)
    with pytest.raises(UserError, match="trust_code"):
        rlhf_jax.load_config("run")


def test_shipped_code_needs_no_consent(tmp_path):
    config = {"algorithm": "grpo", "reward": {"functions": ["rlhf_jax.tasks.gsm8k:correct"]}}
    (tmp_path / "config.json").write_text(json.dumps({"format": 1, "config": config}))
    assert rlhf_jax.load_config(tmp_path).reward.functions == ("rlhf_jax.tasks.gsm8k:correct",)


COMPILING = """
import signal, sys
from rlhf_jax import main
from rlhf_jax.run.session import Stop

def compile_for_long(*_):
    import jax
    program = jax.jit(lambda x: [jax.numpy.sort(x[i:]) for i in range(300)]).lower(jax.numpy.ones(1000))
    with Stop():
        print("compiling", flush=True)
        program.compile()

signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run in the background
main._run = compile_for_long
sys.exit(main.main())
"""


@pytest.mark.slow
def test_a_second_interrupt_during_a_compilation_gives_status_130():
    command = [sys.executable, "-c", COMPILING, "--workdir=unused"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
    ) as process:
        process.stdout.readline()
        for _ in range(2):
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
        assert process.wait() == 130
