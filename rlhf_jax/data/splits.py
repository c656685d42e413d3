"""Refuses splits that share a file, unless the user explicitly gave that file for both."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path

from rlhf_jax.data import excel_files, shards
from rlhf_jax.data.shards import Shard
from rlhf_jax.errors import UserError


def check_separate(sources: Mapping[str, object]) -> None:
    """Raises if two splits read one file by accident. `sources` maps splits to sources, training first."""
    files = {split: _files(source, split) for split, source in sources.items()}
    for first, second in itertools.combinations(files, 2):
        for path in sorted(files[first].keys() & files[second].keys()):
            one, other = files[first][path], files[second][path]
            is_workbook = shards.format_of(other.path) == ".xlsx"
            if is_workbook and _sheet(one, first) != _sheet(other, second):
                continue
            if other.chosen_by == "folder" or (is_workbook and not other.sheet):
                raise UserError(
                    f"data.{second}: {other.path if is_workbook else other.path.parent} has no split "
                    f"{second!r}, so the rows of data.{first} would stand in for it. Give other rows, or "
                    f"leave data.{second} unset. To use the same rows on purpose, name the file, write "
                    "`BOOK.xlsx:SHEET`, or give both fields the same glob."
                )
            if files[first].keys() != files[second].keys() and {one.chosen_by, other.chosen_by} != {"name"}:
                raise UserError(
                    f"data.{first} and data.{second} would both read {other.path}, as a folder or a glob "
                    "takes it in. Move the file, or narrow the glob."
                )


def _files(source: object, split: str) -> dict[Path, Shard]:
    """Returns a source's local files, keyed by real path. Rows in Python and hub data sets have none."""
    names = [str(source)] if isinstance(source, str | os.PathLike) else []
    if isinstance(source, list | tuple | set) and shards.are_paths(source):
        names = [str(name) for name in source]
    try:
        return {Path(os.path.realpath(x.path)): x for name in names for x in shards.find(name, split)}
    except UserError:  # the same error is raised when the split is read, and some modes never read it
        return {}


def _sheet(shard: Shard, split: str) -> str:
    return excel_files.sheet_title(shard.path, shard.sheet, split)
