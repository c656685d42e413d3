"""A damaged or foreign cache file is never used, and a row too deep to store is refused."""

import pytest

from rlhf_jax import UserError
from rlhf_jax.data import cache, datasets, sources
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.data.layouts import Columns
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.tasks import TASKS


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE_FILE", 0)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    model = Pretrained("tiny-random:gpt2")

    def load(text, encoder_class=Encoder):
        encoder = encoder_class(model, "prompts", TASKS["prompts"].prepare, 20, 5, "left")
        (tmp_path / "rows").write_text(text)
        examples = datasets.load(sources.open_source(tmp_path / "rows"), Columns(), encoder)
        return [examples[i].row["prompt"] for i in range(len(examples))]

    return load


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: bytes(len(data) // 2) + data[len(data) // 2 :],
        lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
        lambda data: data[:-1],
        lambda data: b"",
        lambda data: data.replace(b"second", b"sekond"),
    ],
    ids=["zeroed start", "zeroed end", "truncated", "empty", "one letter"],
)
def test_a_damaged_cache_file_is_rebuilt(load, tmp_path, damage):
    assert load('"first"\n"second"') == ["first", "second"]
    (path,) = (tmp_path / "data").iterdir()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert load('"first"\n"second"') == ["first", "second"] and path.read_bytes() != damaged


def test_the_deepest_row_that_is_read_can_be_cached(load):
    def row(depth):
        return '{"prompt": "a", "tree": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert load(row(100)) == ["a"]
    with pytest.raises(UserError, match="line 1: a value is nested too deeply"):
        load(row(900))


def test_a_subclass_of_the_encoder_has_a_cache_file_of_its_own(load):
    class Shouting(Encoder):
        def __call__(self, row, where):
            return super().__call__({"prompt": row["prompt"].upper()}, where)

    assert load('"first"') == ["first"]
    assert load('"first"', Shouting) == ["FIRST"]
