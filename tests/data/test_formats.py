"""The same rows come out of every format and container, and what cannot be read faithfully is refused."""

import datetime
import decimal
import gzip
import json
import math
import random
import zipfile

import openpyxl
import pyarrow
import pytest
from formats import COMPRESS, WRITERS, columns, grid, jsonl, workbook
from pyarrow import parquet

from rlhf_jax import UserError
from rlhf_jax.data import files, sources, tables
from rlhf_jax.data.sources import open_source

PIECES = (*"\"',;|\n \\é雪🙂\u2028{[", ", ", "\n\n", "007", "1.50", "nan", "true", "tea")


def rows_of(given, field="data.train"):
    return [record.row for record in open_source(given, field).records()]


def prompts_of(given, field="data.train"):
    return [row["prompt"] for row in rows_of(given, field)]


def refused(given, message, field="data.train"):
    with pytest.raises(UserError, match=message):
        rows_of(given, field)


def save(folder, *names):
    """Each file holds one prompt: its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(jsonl([{"prompt": name}]))


def random_rows(layout, rng):
    def text():
        found = "".join(rng.choices(PIECES, k=rng.randint(1, 6)))
        return found if found.strip() else text()

    def chat():
        keys = rng.sample(["city", "unit", "role", "content"], rng.randint(1, 3))
        call = {"type": "function", "function": {"name": "look", "arguments": {key: text() for key in keys}}}
        parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
        messages = [
            {"role": "user", "content": text()},
            {"role": "assistant", "content": rng.choice([None, text()]), "tool_calls": [call]},
            {"role": "tool", "name": "look", "content": text()},
            {"role": "assistant", "content": text()},
        ]
        tools = [{"type": "function", "function": {"name": "look", "parameters": parameters}}]
        return rng.choice(
            [{"messages": messages, "tools": tools}, {"messages": messages[::3], "tools": None}]
        )

    make = {
        "prompts": lambda: {"prompt": text()},
        "completions": lambda: {"prompt": text(), "completion": text(), "label": rng.random() < 0.5},
        "pairs": lambda: {
            "prompt": text(),
            "chosen": text(),
            "rejected": text(),
            "margin": rng.randint(-9, 9) / 4,
        },
        "chats": chat,
    }
    return [make[layout]() for _ in range(rng.randint(1, 12))]


@pytest.mark.parametrize("name", WRITERS)
def test_random_rows_are_the_same_in_every_format(name, tmp_path):
    for seed, layout in enumerate(["prompts", "completions", "pairs", "chats"] * 2):
        rows = random_rows(layout, random.Random(seed))
        (folder := tmp_path / f"[{seed}] é").mkdir()
        assert rows_of(WRITERS[name](rows, folder)) == rows, seed


def test_tables_in_python_lose_the_nulls_that_arrow_added():
    import datasets

    rows = random_rows("chats", random.Random(0))
    table = pyarrow.table(columns(rows))
    data = datasets.Dataset(table)
    assert table.to_pylist() != rows
    for given in (table, table.to_pandas(), data, data.with_format("numpy"), data.to_iterable_dataset()):
        assert rows_of(given) == rows
    assert rows_of(data.select([2, 0])) == [rows[2], rows[0]]


def test_a_null_stays_where_it_is_real_or_not_part_of_a_chat(tmp_path):
    import datasets

    call = {"function": {"name": "dim", "arguments": {"room": None, "level": 0.3}}}
    rows = [{"messages": [{"role": "assistant", "tool_calls": [call]}], "info": {"a": 1, "b": None}}]
    kinds = {"messages": datasets.List(datasets.Json()), "info": dict.fromkeys("ab", datasets.Value("int8"))}
    data = datasets.Dataset.from_list(rows, datasets.Features(kinds))
    data.to_parquet(tmp_path / "a.parquet")
    assert rows_of(data) == rows_of(tmp_path / "a.parquet") == rows


def test_values_keep_their_types(tmp_path):
    values = {"day": datetime.date(2024, 1, 2), "raw": b"\xff", "price": decimal.Decimal("1.50")}
    table = pyarrow.Table.from_pylist([{"answer": math.nan, **values}])
    parquet.write_table(table, tmp_path / "a.parquet")
    (row,) = rows_of(tmp_path / "a.parquet")
    assert math.isnan(row.pop("answer")) and row == values
    assert rows_of(table.to_pandas()) == [{"answer": None, **values}]


def test_a_workbook_reads_as_it_is_shown(tmp_path, caplog):
    header, day = ["Question", "Answer", "Gold N", "Day"], datetime.datetime(2024, 1, 2, 3, 4)
    cells = [["Our quiz"], [], header, ["a_x000D_\nb", 42.0, 3, day], [], [True, 0.1 + 0.2, 0.5]]
    records = list(open_source(workbook(tmp_path / "a.xlsx", empty=[], quiz=cells)).records())
    assert [record.row for record in records] == [
        {"question": "a\nb", "answer": "42", "gold_n": 3, "day": "2024-01-02 03:04:00"},
        {"question": "TRUE", "answer": "0.3", "gold_n": 0.5, "day": None},
    ]
    assert records[1].where.endswith("a.xlsx:quiz, row 6") and "1 row(s) of text above" in caplog.text
    refused(workbook(tmp_path / "a.xlsx", empty=[]), "holds no rows")


@pytest.mark.parametrize(
    ("value", "shown", "message"),
    [
        (datetime.date(2024, 1, 2), "m/d", "row 2: `answer` is stored as 2024-01-02"),
        (0.5, "0%", "row 2: `answer` is stored as 0.5"),
        (7, "000", "row 2: `answer` is stored as 7"),
        (12345678901234567890, "General", "row 2: `answer` is stored as 1.2"),
        ("#DIV/0!", "General", "row 2: `answer` is stored as #DIV/0!"),
        ("=1+1", "General", "cell B2 starts with `=`, but no result is stored"),
    ],
)
def test_a_cell_whose_text_is_lost_is_refused(tmp_path, value, shown, message):
    book = openpyxl.Workbook()
    for row in (["question", "answer"], ["How much?", value]):
        book.active.append(row)
    book.active["B2"].number_format = shown
    book.save(tmp_path / "a.xlsx")
    refused(tmp_path / "a.xlsx", message)


def with_rows_as_xml(path, xml):
    with zipfile.ZipFile(workbook(path, rows=[["prompt"]])) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book:
        for name, text in parts.items():
            book.writestr(name, text.replace("</sheetData>", f"{xml}</sheetData>"))
    return path


def test_a_formula_gives_its_stored_result(tmp_path):
    xml = '<row r="2"><c r="A2"><f>1+1</f><v>2</v></c></row>'
    xml += '<row r="3"><c r="A3" t="str"><f>""</f><v/></c></row>'
    assert prompts_of(with_rows_as_xml(tmp_path / "a.xlsx", xml)) == ["2"]


def test_no_sheet_is_left_out_in_silence(tmp_path, caplog):
    path = workbook(tmp_path / "a.xlsx", **{name: grid([{"prompt": name}]) for name in ("Old", "Train")})
    assert prompts_of(f"{path}:Old") == ["Old"] and not caplog.text
    assert prompts_of(path) == ["Train"] and "['Old', 'Train'], only 'Train' is read" in caplog.text
    refused(path, r"has the sheets \['Old', 'Train'\], and no single sheet .* Choose one", "data.validation")
    refused(f"{path}:New", "has the sheets")
    cells = grid([{"prompt": "a"}])
    refused(workbook(tmp_path / "b.xlsx", train=cells, train2=cells), "no single sheet for the split 'train'")
    refused(workbook(tmp_path / "b.xlsx", train=cells), "for the split 'validation'", "data.validation")


def test_a_folder_is_read_in_natural_order_and_the_rest_is_named(tmp_path, caplog):
    save(tmp_path, "p10.jsonl", "p2.jsonl.gz", "README.txt", "plot.png", ".cache/p1.jsonl")
    assert prompts_of(tmp_path) == ["p2.jsonl.gz", "p10.jsonl"]
    assert "but not README.txt, plot.png" in caplog.text
    refused(f"{tmp_path}:train", "has no split 'train'. Leave the split out")
    save(tmp_path, "p2.csv")
    refused(tmp_path, r"holds \*.csv, \*.jsonl. Choose with a glob")
    refused(tmp_path / ".cache" / "p1.jsonl" / "x", "there is no file")
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "holds no file that ends in")


def test_numbered_documents_are_no_shards(tmp_path):
    save(tmp_path, "001.jsonl", "003.jsonl")
    assert prompts_of(tmp_path) == ["001.jsonl", "003.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("Quiz_Training2.json", "quiz_val.json", "quiz_test.json"),
        ("train/0.jsonl", "validation/0.jsonl", "test/0.jsonl"),
        tuple(f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "train_prefs")),
    ],
)
def test_splits_in_one_folder_are_kept_apart(tmp_path, caplog, names):
    save(tmp_path, *names)
    assert prompts_of(tmp_path) == [names[0]] and names[2] in caplog.text
    assert prompts_of(tmp_path, "data.validation") == prompts_of(f"{tmp_path}:validation") == [names[1]]
    refused(f"{tmp_path}:other", "has no split 'other'. Write")
    refused(tmp_path / "**", "which is named after the split")


def test_a_glob_keeps_to_its_split_unless_it_names_another(tmp_path):
    save(tmp_path, "rows.jsonl", "test_1.jsonl")
    refused(tmp_path / "*.jsonl", "matches test_1.jsonl")
    assert prompts_of(tmp_path / "test_*") == ["test_1.jsonl"]


def test_no_data_file_of_a_folder_is_left_out_unasked(tmp_path):
    save(tmp_path, "train.jsonl", "stats.json")
    assert prompts_of(tmp_path) == ["train.jsonl"]
    save(tmp_path, "latest.jsonl")
    refused(tmp_path, "but also latest.jsonl, named after no split")
    assert prompts_of(f"{tmp_path}:train") == ["train.jsonl"]
    assert prompts_of(tmp_path / "*.jsonl") == ["latest.jsonl", "train.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00003.jsonl", "train-00001-of-00003.jsonl", "train-00002-of-00003.jsonl"),
        ("rows_1_of_3.jsonl", "rows_2_of_3.jsonl", "rows_3_of_3.jsonl"),
        ("part-000.jsonl", "part-001.jsonl", "part-002.jsonl"),
        ("shard_0.jsonl", "shard_1.jsonl", "shard_2.jsonl"),
        tuple(f"part-0000{i}-5e1f-c000.jsonl" for i in range(3)),
    ],
)
def test_a_missing_or_empty_shard_is_refused(tmp_path, names):
    save(tmp_path, names[0], names[2])
    for given in (tmp_path, tmp_path / "*.jsonl"):
        refused(given, f"lacks the shard {names[1]}")
    assert len(rows_of([tmp_path / names[0], tmp_path / names[2]])) == 2
    (tmp_path / names[1]).touch()
    refused(tmp_path, f"{names[1]} is empty")
    save(tmp_path, names[1])
    assert prompts_of(tmp_path) == list(names)


def test_shards_that_are_chosen_unfinished_or_present_twice(tmp_path):
    save(tmp_path, "p-0-of-3.jsonl", "p-1-of-3.jsonl")
    assert len(rows_of(tmp_path / "p-[01]-of-*")) == 2
    save(tmp_path, "p-2-of-3.jsonl.part")
    refused(tmp_path, "is an unfinished download")
    (tmp_path / "p-2-of-3.jsonl.part").rename(tmp_path / "p-1-of-3.jsonl.gz")
    refused(tmp_path, "both compressed and unpacked")


def test_a_saved_data_set_gives_its_own_files_and_the_split_of_the_field(tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    folder = WRITERS["saved splits"](rows, tmp_path).removesuffix(":train")
    WRITERS["arrow stream"](rows, tmp_path / "splits" / "train")  # as `map` leaves its cache there
    assert rows_of(folder) == rows and prompts_of(folder, "data.test") == ["held out"]
    refused(folder, r"no split 'validation'.*\['test', 'train'\]", "data.validation")
    next(tmp_path.glob("splits/train/data-*")).unlink()
    refused(folder, "data-00000-of-00001.arrow is missing")


def test_an_existing_path_is_never_a_glob(tmp_path):
    save(tmp_path, "a[1].jsonl", "a1.jsonl", "*.jsonl", "set[1]/x.jsonl", "set1/y.jsonl")
    for given, name in (("a[1].jsonl",) * 2, ("*.jsonl",) * 2, ("set[1]/*.jsonl", "set[1]/x.jsonl")):
        assert prompts_of(tmp_path / given) == [name]
    assert prompts_of(tmp_path / "a[12].jsonl") == ["a1.jsonl"]
    refused(tmp_path / "b*.jsonl", "there is no file")


def test_a_list_of_paths_is_never_a_list_of_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "a.jsonl", "my b.jsonl", "more/c.jsonl")
    assert prompts_of(["my b.jsonl", tmp_path / "a.jsonl", "more"]) == [
        "my b.jsonl",
        "a.jsonl",
        "more/c.jsonl",
    ]
    assert prompts_of(("more/*",)) == ["more/c.jsonl"]
    refused(["x.jsonl", "y.jsonl"], "there is no file x.jsonl")
    for given in (["a.jsonl", "Hello"], iter(["a.jsonl"])):
        refused(given, r"data.train\[0\] is the name of a file")
    for prompts in (
        ["Explain src/a.json", "Open a.jsonl"],
        ["/* Sorts a list */"],
        ["more", "less"],
        ["6/2*3=", "8/4*2="],
        ["more: is it less?", "more:"],
        ["/help", "/reset"],
        ["x" * 9999],
    ):
        assert prompts_of(prompts) == prompts


def test_words_that_name_folders_are_not_guessed_at(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, "docs/a.jsonl", "tests/b.jsonl", "set/train.jsonl", "set/test.jsonl")
    for words in (["docs", "tests"], ["."], ["set:test"], ["doc*"]):
        refused(words, "could be a prompt or a path")
    assert prompts_of(["./docs", "tests"]) == ["docs/a.jsonl", "tests/b.jsonl"]
    assert prompts_of(["./set:test", "set:train"]) == ["set/test.jsonl", "set/train.jsonl"]
    refused(["./docs", "./tets"], "there is no file ./tets")
    refused(["book.xlsx:one", "book.xlsx:two"], "there is no file book.xlsx:one")


def test_large_shards_are_cached_by_the_content_of_each(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_FILE", 30)
    save(tmp_path, "a.jsonl", "b.jsonl")
    key = open_source(tmp_path).key
    (tmp_path / "b.jsonl").write_text(jsonl([{"prompt": "changed"}]))
    assert key and key != open_source(tmp_path).key


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_that_are_joined_cut_or_expand_too_much(tmp_path, monkeypatch, suffix):
    path, data = tmp_path / f"a.jsonl.{suffix}", COMPRESS[suffix](b'{"prompt": "a"}\n')
    path.write_bytes(data + data)
    assert prompts_of(path) == ["a", "a"]
    path.write_bytes(data + data[:-5])
    refused(path, "cannot be read")
    monkeypatch.setattr(files, "SMALL_EXPANSION", 2**20)
    path.write_bytes(COMPRESS[suffix](b"\n" * 2**21))
    refused(path, "expands beyond the limit of 200 times")


def test_the_limits_on_whole_files(tmp_path, monkeypatch):
    for cell in ("XFD2", f"A{2**40}"):
        xml = f'<row r="{cell.lstrip("AXFD")}"><c r="{cell}"><v>1</v></c></row>'
        refused(with_rows_as_xml(tmp_path / "a.xlsx", xml), "limit of 1,048,576 rows and 1,024 columns")
    monkeypatch.setattr(files, "SMALL_EXPANSION", 2**20)
    refused(with_rows_as_xml(tmp_path / "a.xlsx", " " * 2**22), "expands beyond the limit")
    parquet.write_table(pyarrow.table({"prompt": [" " * 2**22]}), tmp_path / "a.parquet", compression="zstd")
    refused(tmp_path / "a.parquet", "expands beyond the limit")
    monkeypatch.setattr(tables, "MAX_WORKBOOK", 100)
    refused(with_rows_as_xml(tmp_path / "a.xlsx", ""), "unpacks beyond the limit of 100 bytes")
    monkeypatch.setattr(files, "MAX_DOCUMENT", 100)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(["é"] * 20).encode()))
    refused(tmp_path / "a.json.gz", "exceeds the limit of 100 characters")


@pytest.mark.parametrize("name", ["jsonl", "json", "csv", "xlsx", "parquet with the json type"])
def test_deep_nesting_is_refused_at_one_depth(tmp_path, name):
    def rows(depth):
        extra = json.loads("[" * (depth - 3) + "]" * (depth - 3))
        return [{"prompt": [{"role": "user", "content": "a", "extra": extra}]}]

    assert rows_of(WRITERS[name](rows(100), tmp_path)) == rows(100)
    for depth in (101, 800):
        refused(
            WRITERS[name](rows(depth), tmp_path), r"(line|row) \d: a value is nested too deeply.* 100 levels"
        )
        refused(rows(depth), r"data.train\[0\]: a value is nested too deeply")
