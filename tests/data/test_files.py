"""Files as people save them read like the clean one, and a broken one is named."""

import gzip
import json
import re

import pytest

from rlhf_jax import UserError
from rlhf_jax.data import files, sources
from rlhf_jax.data.layouts import Columns

ROWS = [{"prompt": 'café\u2028 "bar"; a, b', "gold_n": 1.5}, {"prompt": "two\nlines", "gold_n": 2}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BODY = '"café\u2028 ""bar""; a, b",1.5\n"two\nlines",2\n'
CSV = f"prompt,gold_n\n{BODY}"
SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n  \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def rows_of(source):
    return [record.row for record in source.records()]


@pytest.fixture
def load(tmp_path):
    def load(name, data, *columns, encoding="utf-8", text_columns=()):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return rows_of(
            sources.open_source(tmp_path / name, "data.train", Columns(columns, text_columns), encoding)
        )

    return load


@pytest.mark.parametrize("how", SAVED)
def test_encodings_and_line_endings(load, how):
    for name, text in (("rows", JSONL), ("rows.CSV.gz", CSV), ("rows.json", json.dumps(ROWS, indent=2))):
        assert load(name, SAVED[how](text)) == ROWS


COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps(COLUMNS)),
        ("a.json", json.dumps({name: dict(enumerate(values)) for name, values in COLUMNS.items()})),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("a.csv", f'"Prompt ", Gold N\n{BODY}'),
        ("a.csv", f"Summary\nExported today, by us\n,\n{CSV},\n"),
        ("a.csv", "sep=;\nprompt;gold_n\n" + BODY.replace('",', '";').replace("1.5", "1,5")),
        ("a.csv", "prompt, gold_n\n" + BODY.replace('",', '", ')),
        ("a.csv", "prompt,gold_n,,\n" + BODY.replace("5\n", "5,,\n")),
        ("a.csv", CSV.replace("5\n", "5\n\ufeffprompt,gold_n\n")),
        ("a.txt", CSV.replace('",', '"\t').replace("t,g", "t\tg")),
        ("a.txt", "prompt, gold_n\n" + BODY.replace('",', '", ')),
        ("a.txt", CSV),
        ("a.txt", JSONL),
        ("a.tsv", CSV.replace('",', '"\t').replace("t,g", "t\tg")),
    ],
)
def test_other_forms_of_the_same_table(load, name, text):
    assert load(name, text) == ROWS


def test_what_a_cell_becomes(load, caplog):
    chat = [{"role": "user", "content": "a"}]
    text = f'Title\nask,code,label,note,messages\n12,007,TRUE,,"{chat}"\n1.50,8,false,NA,\n'
    assert load("a.csv", text, "prompt=ask") == [
        {"ask": "12", "code": "007", "label": True, "note": None, "messages": chat},
        {"ask": "1.50", "code": "8", "label": False, "note": "NA", "messages": None},
    ]
    assert "1 line(s) of text above it" in caplog.text
    assert load("a.csv", 'prompt\na, b\n"c, d"\n') == [{"prompt": "a, b"}, {"prompt": "c, d"}]
    assert load("a.tsv", 'prompt\tn\n"Hi" she said\t1\n') == [{"prompt": '"Hi" she said', "n": 1}]
    assert [row["prompt"] for row in load("a.tsv", 'n\tprompt\n1\t"a\n2\tb"\n')] == ['"a', 'b"']
    assert load("a.csv", "prompt\nQuestion, why?\n") == [{"prompt": "Question, why?"}]
    assert load("a.csv", "question;answer\nq;1,000\n") == [{"question": "q", "answer": "1,000"}]
    assert load("a.json", '{"prompt": "p", "examples": ["a"]}') == [{"prompt": "p", "examples": ["a"]}]
    assert load("a.txt", "one\n\n{two}\r\n") == [{"text": "one"}, {"text": "{two}"}]
    assert load("a.json", json.dumps({"messages": chat})) == [{"messages": chat}]


@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Gruß"), ("cp1251", "река"), ("gbk", "河流"), ("shift_jis", "ソフト"), ("utf-16-le", "река")],
)
def test_a_file_without_a_byte_order_mark_has_the_given_encoding(load, encoding, word):
    texts = {
        "a.csv": f"text\n{word}\n",
        "a.txt": f"{word}\n",
        "a.jsonl": f'{{"text": "{word}"}}\n',
        "a.json": f'[{{"text": "{word}"}}]',
    }
    for name, text in texts.items():
        with pytest.raises(UserError, match=r"line \d: .* not valid utf-8.* data\.encoding"):
            load(name, text.encode(encoding))
        assert load(name, text.encode(encoding), encoding=encoding) == [{"text": word}]
        assert load(name, text.encode("utf-8-sig"), encoding=encoding) == [{"text": word}]


@pytest.mark.parametrize("cell", ["1,200", "n/a", "#DIV/0!", "$5", "40%", "-", "unknown", "TRUE", "05"])
def test_an_odd_cell_among_numbers_is_named(load, cell):
    text = f'prompt,Gold N\na,3\nb,"{cell}"\nc,4.50\nd,\n'
    with pytest.raises(UserError, match=f"line 3: `gold_n` is '{re.escape(cell)}'.* data.text_columns"):
        load("a.csv", text)
    assert [row["gold_n"] for row in load("a.csv", text, text_columns=["Gold N"])] == [
        "3",
        cell,
        "4.50",
        None,
    ]


def test_postcodes_stay_text_though_few_start_with_zero(load):
    codes = ["10001", "02134", "94103", "60601"]
    assert [row["zip"] for row in load("a.csv", "prompt,zip\n" + "".join(f"a,{x}\n" for x in codes))] == codes


def test_three_decimal_places_are_read_where_they_are_clear(load):
    for cells in (["3", "1.125"], ["1.200", "3.000"], ["3", "1.200", "0.5"]):
        rows = load("a.csv", "prompt,n\n" + "".join(f"a,{cell}\n" for cell in cells))
        assert [row["n"] for row in rows] == [float(cell) for cell in cells]


def test_a_column_of_text_may_hold_numbers(load):
    assert [row["city"] for row in load("a.csv", "prompt,city\na,Oslo\nb,12\nc,Rome\n")] == [
        "Oslo",
        "12",
        "Rome",
    ]
    rows = load("a.csv", "instruction,input,output\nAdd one,1,2\nAdd one,2,3\nSpell,3,three\n")
    assert [(row["input"], row["output"]) for row in rows] == [("1", "2"), ("2", "3"), ("3", "three")]


@pytest.mark.parametrize(
    "lines",
    [
        ["Title, if any", "Name a river", "Count to ten"],
        ["Answer, briefly", "Yes, or no"],
        ["Question, sir", "Why, though", "Name a river", "Count to ten"],
        ["Text, please"],
    ],
)
def test_a_sentence_with_a_comma_is_not_a_header(load, lines):
    assert load("a.txt", "\n".join(lines)) == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("rows", b"{}\n\n{broken\n", "rows, line 3: not valid JSON"),
        ("rows", b"{}\n[1]\n", "line 2: expected one object"),
        ("rows", b'{}\n{"prompt": "caf\xe9"}\n', "line 2: the text is not valid utf-8"),
        ("rows", b'{}\n{"prompt": "\\ud800"}\n', "line 2: the text is not valid Unicode"),
        ("rows", b"[" * 100_000, "line 1: a value is nested too deeply"),
        ("rows", b"{}\n" + b" " * (files.MAX_LINE + 5), "line 2: longer than the limit"),
        ("rows", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("rows", b"\n", "holds no rows"),
        ("a.json", "[\n{},\n{}\n{}]", "line 4: not valid JSON"),
        ("a.json", "[{},\n{}", "line 2: not valid JSON"),
        ("a.json", "[{}]\n[{}]", "line 2: not valid JSON"),
        ("a.csv", CSV + "a, b,3\n", r"line 5: 3 cell\(s\), but the header has 2"),
        ("a.csv", CSV + "Total\n", r"line 5: 1 cell\(s\)"),
        ("a.csv", CSV + '"open,3\nb,4\n', "line 5: not valid CSV"),
        ("a.csv", "prompt,completion,note\na,b,\nHello, world,hi,\n", r"line 3: 4 cell"),
        ("a.csv", "x,y\n1,2\n", "header with a known column"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are called `prompt`"),
        ("a.csv", "messages\n[{'role': 'user'} {'role': 'x'}]\n", "line 2: `messages` starts like a list"),
        ("a.csv", "prompt\nd\xe9j\xe0\n".encode() + b"caf\xc3\n", "line 3: the text is not valid utf-8"),
        ("a.csv", "prompt\nd\xe9j\xe0 ".encode() + b"caf\xc3\n", "line 2: the text is not valid utf-8"),
        ("a.csv", b"prompt\ncaf\xc3\n" + "d\xe9j\xe0\n".encode(), "line 2: the text is not valid utf-8"),
        ("a.csv", b"prompt\n\x81\n", "line 2: the text is not valid utf-8"),
        ("a.csv", "prompt,n\na,NA\nb,NA\nc,1\n", "line 2: `n` is 'NA', but is a plain number in 1 of 3"),
        ("a.csv", "prompt,n\na,3\nb,1.200\n", "line 3: `n` is '1.200' among whole numbers"),
        ("a.csv", "prompt;n\na;1.234\nb;3\n", "line 2: `n` is '1.234' among whole numbers"),
        ("a.csv", "prompt,ok\na,false\nb,true\nc,yes\n", "line 4: `ok` is 'yes', but is true or false"),
        ("a.tsv", 'prompt\tn\n"a" b\t1\nc\t?\n', "line 3: `n` is"),
        ("a.csv", "query,kind\nGo,order\nWhy?,question\nStop,order\n", "header with a known column"),
        ("a.zip", b"PK\x03\x04rest", "is a spreadsheet or an archive"),
        ("a.xlsx", b"PK\x03\x04rest", "cannot be read as an .xlsx workbook"),
        ("a.arrow", b"ARROW1", "cannot be read as Arrow"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_a_broken_file_is_named(load, name, data, message):
    with pytest.raises(UserError, match=message):
        load(name, data)


def test_tables_in_python_and_parquet(tmp_path):
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    for rows in (iter(ROWS), COLUMNS, table, table.with_format("numpy"), table.to_pandas(), table.data.table):
        assert rows_of(sources.from_rows(rows, "rows")) == ROWS
    table.to_parquet(tmp_path / "a.parquet")
    assert rows_of(sources.open_source(tmp_path / "a.parquet")) == ROWS
    with pytest.raises(UserError, match="the rows of one split"):
        sources.from_rows(datasets.DatasetDict(train=table), "rows")


def test_a_data_set_is_read_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder, card = tmp_path / "set", "---\nconfigs:\n"
    for name, text in (("main", JSONL), ("other", '{"prompt": "x"}')):
        (folder / name).mkdir(parents=True)
        (folder / name / "validation.jsonl").write_text(text, encoding="utf-8")
        card += f"- config_name: {name}\n  data_dir: {name}\n"
    (folder / "README.md").write_text(f"{card}---\n")
    for spec, default in ((f"{folder}#main:validation", "train"), (f"{folder}#main@v1", "validation")):
        assert rows_of(sources.from_hub(spec, default)) == ROWS
    with pytest.raises(UserError, match="split test, cannot be loaded"):
        sources.from_hub(f"{folder}#main", "test")
    (folder / "other" / "train-00001-of-00002.jsonl").write_text('{"prompt": "y"}')
    with pytest.raises(UserError, match="lacks the shard train-00000-of-00002"):
        sources.from_hub(f"{folder}#other", "train")
