"""What a run reads and refuses, given a user's files and the settings that describe them."""

import pytest
from formats import grid, jsonl, workbook

from rlhf_jax import UserError
from rlhf_jax.data import sources
from rlhf_jax.data.datasets import Datasets, DataSettings
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.main import main
from rlhf_jax.tasks import TASKS

ROWS = [{"prompt": f"q{i}", "completion": " a"} for i in range(8)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    for name, rows in (("a", ROWS[:4]), ("b", ROWS[4:])):
        (tmp_path / "parts" / f"{name}.jsonl").write_text(jsonl(rows))
    workbook(tmp_path / "one.xlsx", Sheet1=grid(ROWS))
    workbook(tmp_path / "two.xlsx", train=grid(ROWS[:4]), validation=grid(ROWS[4:]))


def load(max_rows=None, **settings):
    encoder = Encoder(Pretrained("tiny-random:gpt2"), "demonstrations", TASKS["prompts"].prepare)
    splits = dict.fromkeys(["train", "validation", "test"])
    return Datasets(DataSettings(**settings), splits, encoder, lambda _: encoder, {}, max_rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": "parts", "validation": "./parts/"}, "has no split 'validation'"),
        ({"train": "parts", "test": "parts"}, "has no split 'test'"),
        ({"train": "one.xlsx", "validation": "one.xlsx"}, "has no split 'validation'"),
        ({"train": "parts/*.jsonl", "test": "parts/b.jsonl"}, "would both read parts/b.jsonl"),
        ({"train": "parts", "validation": "parts/a.jsonl"}, "would both read parts/a.jsonl"),
        ({"train": "parts", "encoding": "excel"}, "data.encoding is 'excel'"),
    ],
)
def test_a_source_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load(**settings)


def test_the_command_reports_a_refused_source(capsys):
    flags = ["--config.data.train=parts", "--config.data.test=parts", "--config.task=prompts"]
    assert main(["--config=configs/sft_tldr.py:tiny", "--mode=check", *flags]) == 2
    assert "has no split 'test'" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("train", "validation", "sizes"),
    [
        ("parts/a.jsonl", "parts/a.jsonl", [4, 4]),
        ("parts/*", "parts/*", [8, 8]),
        ("one.xlsx", "one.xlsx:Sheet1", [8, 8]),
        ("two.xlsx", "two.xlsx", [4, 4]),
        ("one.xlsx", "parts", [8, 8]),
    ],
)
def test_separate_rows_and_rows_plainly_given_as_both_are_read(train, validation, sizes):
    assert [len(split) for split in load(train=train, validation=validation).splits.values()] == sizes


def test_max_rows_limits_only_the_validation_set():
    data = load(max_rows=3, train="parts", validation="one.xlsx", test="parts/*")
    assert {name: len(split) for name, split in data.splits.items()} == {
        "train": 8,
        "validation": 3,
        "test": 8,
    }
    assert len(data.demonstrations("parts/a.jsonl", "pretraining.data")) == 4


def test_the_settings_for_text_files_apply_to_a_cached_file_too(tmp_path, monkeypatch):
    def first_prompt(**settings):
        return load(train="a.csv", validation="a.csv", **settings).splits["train"][0].row["prompt"]

    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    (tmp_path / "a.csv").write_bytes("prompt,completion,n\nя1,ok,1\nя2,ok,n/a\n".encode("cp1251"))
    with pytest.raises(UserError, match=r"a\.csv, line 2.*data\.encoding"):
        first_prompt(text_columns=("n",))
    assert first_prompt(text_columns=("n",), encoding="cp1252") == "ÿ1"
    assert first_prompt(text_columns=("n",), encoding="cp1251") == "я1"
    with pytest.raises(UserError, match=r"a\.csv, line 3: `n` is 'n/a'"):
        first_prompt(encoding="cp1251")


def test_a_misspelt_column_is_refused_though_a_mixture_has_cached_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    (tmp_path / "gold.jsonl").write_text(jsonl([row | {"gold": 1} for row in ROWS]))
    load(train="mix:a=parts/a.jsonl,b=gold.jsonl", columns=("level=gold",))
    with pytest.raises(UserError, match=r"names `gold`, but parts/a\.jsonl has no such column"):
        load(train="parts/a.jsonl", columns=("level=gold",))
