"""What `--mode=check` reads and refuses, given a user's files and the fields that describe them."""

import pytest
from formats import grid, jsonl, workbook

from rlhf_jax.data import sources
from rlhf_jax.main import main

ROWS = [{"prompt": f"q{i}", "completion": " a"} for i in range(8)]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Returns the exit status and the output of a check with the given `data` fields."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    for name, rows in (("a", ROWS[:4]), ("b", ROWS[4:])):
        (tmp_path / "parts" / f"{name}.jsonl").write_text(jsonl(rows))
    workbook(tmp_path / "one.xlsx", Sheet1=grid(ROWS))
    workbook(tmp_path / "two.xlsx", train=grid(ROWS[:4]), validation=grid(ROWS[4:]))

    def check(**fields):
        flags = [f"--config.data.{name}={value}" for name, value in fields.items()]
        status = main(["--config=configs/sft_tldr.py:tiny", "--config.task=prompts", "--mode=check", *flags])
        return status, " ".join("".join(capsys.readouterr()).split())

    return check


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train": "parts", "validation": "./parts/"}, "has no split 'validation'"),
        ({"train": "parts", "test": "parts"}, "has no split 'test'"),
        ({"train": "one.xlsx", "validation": "one.xlsx"}, "has no split 'validation'"),
        ({"train": "parts/*.jsonl", "test": "parts/b.jsonl"}, "would both read parts/b.jsonl"),
        ({"train": "parts", "validation": "parts/a.jsonl"}, "would both read parts/a.jsonl"),
        ({"train": "parts", "encoding": "excel"}, "data.encoding is 'excel'"),
    ],
)
def test_a_source_is_refused(check, fields, message):
    status, output = check(**fields)
    assert status == 2 and message in output


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("parts/a.jsonl", "parts/a.jsonl"),
        ("parts/*", "parts/*"),
        ("one.xlsx", "one.xlsx:Sheet1"),
        ("two.xlsx", "two.xlsx"),
        ("one.xlsx", "parts"),
    ],
)
def test_separate_rows_and_rows_plainly_given_as_both_are_read(check, train, validation):
    assert check(train=train, validation=validation)[0] == 0


def test_the_fields_for_text_files_apply_to_a_cached_file_too(check, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "a.csv").write_bytes("prompt,completion,n\nя1,ok,1\nя2,ok,n/a\n".encode("cp1251"))
    status, output = check(train="a.csv", text_columns="n")
    assert status == 2 and "a.csv, line 2" in output and "data.encoding" in output
    assert "ÿ" in check(train="a.csv", text_columns="n", encoding="cp1252")[1]
    assert "я" in check(train="a.csv", text_columns="n", encoding="cp1251")[1]
    status, output = check(train="a.csv", encoding="cp1251")
    assert status == 2 and "a.csv, line 3: `n` is 'n/a'" in output
