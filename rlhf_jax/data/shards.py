"""Finds the files that a path, a folder, a glob or a list names, and the sheet to read in a workbook.

A set of files is rejected if a shard is missing or if it mixes splits.
"""

import contextlib
import fnmatch
import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rlhf_jax.data import files, tables
from rlhf_jax.data.conversations import warn_once
from rlhf_jax.data.layouts import Columns
from rlhf_jax.data.mixture import Mixture
from rlhf_jax.errors import UserError

_CSV = (".csv", ".tsv", ".tab")
_ARROW = (".parquet", ".arrow", ".feather")
FORMATS = (".jsonl", ".ndjson", ".json", *_CSV, ".txt", ".xlsx", *_ARROW)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
SUFFIXES = FORMATS + COMPRESSIONS
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)(?![a-z])")
_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(("val", "valid", "dev"), "validation")
_SHARD = re.compile(r"([^/]*)-\d+-of-(\d+)[^/]*$")  # matches train_sft-00000-of-00002.parquet
_COUNTED = re.compile(r"(.*?)([0-9]{1,6})([-_]of[-_]([0-9]{1,6}))(?![0-9])(.*)")  # part-2-of-3.jsonl
# Matches train-002.jsonl or shard_2.jsonl, but not 002.json, whose number may be the id of a document.
_NUMBERED = re.compile(r"(.*?(?:(?:part|shard|chunk)[-_.]?|[^0-9](?=0[0-9]{2,5}\.)))([0-9]{1,6})([-_.].*)")
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)\.|~\$", re.IGNORECASE)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete")
log = logging.getLogger("rlhf_jax")


class Shard(NamedTuple):
    path: Path
    sheet: str | None = None
    # How the file was selected: by its name, by a glob, or because its whole folder is read.
    chosen_by: Literal["name", "glob", "folder"] = "name"

    def rows(self, columns: Columns, split: str, encoding: str) -> files.Rows:
        """Reads the file in the format that its suffix names, or as JSON if the suffix is unknown."""
        path, suffix = self.path, _format_of(self.path)
        if suffix in _ARROW:
            return files.arrow_rows(path, "Parquet" if suffix == ".parquet" else "Arrow")
        if suffix == ".xlsx":
            titles = tables.sheet_titles(path)
            title = _choose_sheet(titles, self, split)
            if len(titles) > 1 and not self.sheet:
                log.warning(f"{path}: of the sheets {titles}, only {title!r} is read.")
            return tables.sheet_rows(path, title, columns) if title else iter(())
        files.check_archive(path)
        if suffix in _CSV:
            return tables.csv_rows(path, encoding, columns)
        if suffix == ".txt":
            return tables.txt_rows(path, encoding, columns)
        return files.json_rows(path, encoding)


def find_shards(source: object, field: str, split: str) -> list[Shard]:
    """Returns the local files that the data set `source` has for `split`. Rows in memory have none."""
    if isinstance(source, str | os.PathLike):
        return [] if str(source).startswith("hub:") else _find(str(source), split)
    shards = []
    for name in _listed_paths(source):
        if not (matches := _find(name, split)):
            raise UserError(f"{field}: there is no file {name}. If these are prompts, give dicts.")
        shards += matches
    return shards


def _listed_paths(values: object) -> list[str]:
    """Returns `values` as strings if it is a list of paths, and otherwise an empty list.

    Raises if the values could be either paths or prompts.
    """
    if not (isinstance(values, list | tuple | set) and values and all(map(_is_path, values))):
        return []
    if all(isinstance(x, str) and "/" not in x and not _has_suffix(x) for x in values):
        first = min(values)
        raise UserError(
            f"{first!r} could be a prompt or a path. Write {{'prompt': {first!r}}} or Path({first!r})."
        )
    paths = [str(x) for x in values]
    return sorted(paths) if isinstance(values, set) else paths


def _is_path(value: object) -> bool:
    if not isinstance(value, str) or not value.isprintable():
        return isinstance(value, os.PathLike)
    name = os.path.expanduser(value)
    if os.path.exists(name) or ((split := re.fullmatch(r"(.+):\w[\w ]*", name)) and os.path.exists(split[1])):
        return True
    in_a_folder = os.path.isdir(os.path.dirname(name).rstrip("/"))
    if " " in name:
        return in_a_folder and (_has_suffix(name) or "*" in name)
    if in_a_folder or _has_suffix(name) or re.match(r"hub:|builtin:|.+/\*", name):
        return True
    return "*" in name and bool(glob.glob(name))


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or ".xlsx:" in name.lower()


def _format_of(path: Path) -> str:
    """Returns the file's suffix, ignoring a compression suffix such as `.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSIONS else name).suffix


def _find(name: str, split: str) -> list[Shard]:
    """Returns the files that `name` refers to: `FILE`, `BOOK.xlsx:SHEET`, `FOLDER[:SPLIT]` or a glob."""
    if os.path.exists(name := os.path.expanduser(name)):
        return _shards_at(Path(name), split)
    place, _, part = name.rpartition(":")
    if os.path.isdir(place):
        return _in_folder(Path(place), part, required=True)
    if os.path.isfile(place) and _format_of(Path(place)) == ".xlsx":
        return [Shard(Path(place), part)]
    return _matching(name, split) if glob.has_magic(name) else []


def _matching(name: str, split: str) -> list[Shard]:
    root = next((x for x in Path(name).parents if os.path.isdir(x)), Path())
    pattern = Path(name).relative_to(root)
    matches = sorted_naturally(glob.glob(str(pattern), root_dir=root, recursive=True))
    # `**` matches both a folder and the files in it. Drop such folders, so that no file is read twice.
    parents = {parent for x in matches for parent in Path(x).parents}
    matches = [x for x in matches if Path(x) not in parents]
    examples = {other: x for x in reversed(matches) if (other := _usual_split_of(x))}
    for other in examples.keys() - {split, _usual_split_of(str(pattern))}:
        if "train" in (split, other) or len(examples) > 1:
            raise UserError(
                f"{name} is to give the split {split!r}, but matches {examples[other]}, which is named after "
                f"the split {other!r}. Narrow the glob, rename the file, or list the files in Python."
            )
    _check_complete([root / x for x in matches], name, pattern.name)
    shards = [shard for x in matches for shard in _shards_at(root / x, split)]
    return [shard._replace(chosen_by="glob") for shard in shards]


def _shards_at(path: Path, split: str) -> list[Shard]:
    return _in_folder(path, split) if path.is_dir() else [Shard(path)]


def _in_folder(folder: Path, split: str, required: bool = False) -> list[Shard]:
    """Returns a folder's data files for one split. `required` means that the user wrote `FOLDER:SPLIT`."""
    if (folder / "dataset_dict.json").is_file():  # written by `DatasetDict.save_to_disk`
        splits = _saved_entry(folder / "dataset_dict.json", "splits")
        if split not in splits:
            raise _no_split(folder, split, splits)
        return [Shard(path) for path in _saved_files(folder / split)]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file() and not required:
        return [Shard(path, chosen_by="folder") for path in _saved_files(folder)]
    entries = glob.glob("**", root_dir=folder, recursive=True)
    names = sorted_naturally(x for x in entries if not (folder / x).is_dir())
    data = [x for x in names if _format_of(Path(x)) in FORMATS and not _NOT_DATA.match(Path(x).name)]
    if not data:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    if (splits := sorted(set(filter(None, map(_split_of, data))))) or required:
        if split not in splits:
            raise _no_split(folder, split, splits)
        if not required:
            _check_all_assigned(folder, data, split)
        data = [x for x in data if _split_of(x) == split]
    if len(kinds := sorted({f"{Path(x).parent / '*'}{_format_of(Path(x))}" for x in data})) > 1:
        raise UserError(
            f"{folder} holds {_first_few(kinds)}. Choose with a glob, as in `{folder / kinds[0]}*`."
        )
    unread = sorted_naturally({*names} - {*data})
    if unfinished := [x for x in unread if x.endswith(_UNFINISHED) and _split_of(x) in (split, None)]:
        raise UserError(f"{folder / unfinished[0]} is an unfinished download. Finish it, or remove it.")
    _check_complete([folder / x for x in data], str(folder))
    if unread:
        warn_once(f"{folder}: reading {_first_few(data)}, but not {_first_few(unread)}.")
    return [Shard(folder / x, chosen_by="name" if splits else "folder") for x in data]


def _saved_files(folder: Path) -> list[Path]:
    return [folder / x["filename"] for x in _saved_entry(folder / "state.json", "_data_files")]


def _saved_entry(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not as `save_to_disk` writes it: {error!r}") from None


def _check_complete(paths: Sequence[Path], source: str, pattern: str = "*") -> None:
    """Raises if a numbered shard is missing, or if a file is present both compressed and unpacked.

    A missing shard is allowed if the glob `pattern` excludes its name, since the user left it out on purpose.
    """
    if twice := {x.with_suffix("") for x in paths if x.suffix in COMPRESSIONS} & {*paths}:
        raise UserError(f"{source} has {min(twice)} both compressed and unpacked. Choose one with a glob.")
    if absent := next((x for x in missing_shards(paths) if fnmatch.fnmatchcase(x.name, pattern)), None):
        raise UserError(
            f"{source} lacks the shard {absent.name}. Fetch it, or name the shards that you want without a "
            "`*` in place of their numbers, as in `part-0000[02]-of-00003.jsonl`."
        )


def missing_shards(paths: Sequence[Path]) -> Iterator[Path]:
    """Yields the paths of missing shards, judging by names like `2-of-3` or by gaps in the numbering."""
    series: dict[tuple[Path, str, int], dict[int, re.Match[str]]] = {}
    for path in paths:
        if counted := _COUNTED.fullmatch(path.name):
            series.setdefault((path.parent, counted[1], int(counted[4])), {})[int(counted[2])] = counted
        elif numbered := _NUMBERED.fullmatch(path.name):
            series.setdefault((path.parent, numbered[1], 0), {})[int(numbered[2])] = numbered
    for (folder, prefix, total), present in series.items():
        first, last = min(present), max(present)
        if total:
            is_unpadded = first > 0 and len(present[first][2]) == 1
            start = int(last == total or is_unpadded)  # shard numbers may start at 0 or at 1
            expected = range(start, start + total)
        else:
            # File numbers that start above 1 may be dates or ids, so their gaps are not missing shards.
            expected = range(first, last if first <= 1 else 0)
        match = present[first]
        digits, suffix = len(match[2]), match.string[match.end(2) :]
        yield from (folder / f"{prefix}{i:0{digits}}{suffix}" for i in expected if i not in present)


def sorted_naturally(names: Iterable[str]) -> list[str]:
    """Sorts names in natural order, so that `part-2` comes before `part-10`."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda x: x[0].zfill(20), name), name))


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")


# Splits


def check_separate(sources: Mapping[str, object]) -> None:
    """Raises if two splits read the same file by accident. `sources` maps each split to its data."""
    shards = {split: _local_files(source, split) for split, source in sources.items()}
    for first, second in itertools.combinations(shards, 2):
        for path in sorted(shards[first].keys() & shards[second].keys()):
            one, other = shards[first][path], shards[second][path]
            if is_workbook := _format_of(other.path) == ".xlsx":
                titles = tables.sheet_titles(one.path)
                if _choose_sheet(titles, one, first) != _choose_sheet(titles, other, second):
                    continue
            if other.chosen_by == "folder" or (is_workbook and not other.sheet):
                raise UserError(
                    f"data.{second}: {other.path if is_workbook else other.path.parent} has no split "
                    f"{second!r}, so the rows of data.{first} would stand in for it. Give other rows, or "
                    f"leave data.{second} unset. To use the same rows on purpose, name the file, write "
                    "`BOOK.xlsx:SHEET`, or give both fields the same glob."
                )
            both_named = one.chosen_by == other.chosen_by == "name"
            if shards[first].keys() != shards[second].keys() and not both_named:
                raise UserError(
                    f"data.{first} and data.{second} would both read {other.path}, as a folder or a glob "
                    "takes it in. Move the file, or narrow the glob."
                )


def _local_files(source: object, split: str) -> dict[str, Shard]:
    """Returns a data set's local files, keyed by real path. In-memory and hub data sets have none."""
    parts = mixture.sources.values() if (mixture := Mixture.of(source)) else [source]
    shards = []
    for part in parts:
        with contextlib.suppress(UserError):  # the same error is raised later if the split is read
            shards += find_shards(part, f"data.{split}", split)
    return {os.path.realpath(shard.path): shard for shard in shards}


def _choose_sheet(titles: list[str], shard: Shard, split: str) -> str | None:
    """Returns the sheet to read: the one the user named, the only one, or the one named after the split."""
    if not titles:
        return None
    if shard.sheet:
        chosen = [title for title in titles if title.lower() == shard.sheet.lower()]
    # If several sheets match the split, such as `train` and `train (2)`, an error is raised below.
    elif len(titles) > 1:
        chosen = [title for title in titles if _split_of(title) == split]
        chosen = chosen if split in map(str.lower, chosen) else []
    else:
        chosen = [title for title in titles if split == "train" or _split_of(title) != "train"]
    if len(chosen) != 1:
        problem = f"no sheet {shard.sheet!r}" if shard.sheet else f"no single sheet for the split {split!r}"
        raise UserError(
            f"{shard.path} has the sheets {titles}, and {problem}. Choose one, as in "
            f"`{shard.path}:{titles[0]}`."
        )
    return chosen[0]


def _check_all_assigned(folder: Path, names: list[str], split: str) -> None:
    """Raises if only some of a folder's data files are named after a split, as the rest would go unread."""
    chosen = [x for x in names if _split_of(x) == split]
    # If the split's data has another format, ignore .json and .txt files, which are usually notes.
    side_formats = {".json", ".txt"} - {_format_of(Path(x)) for x in chosen}
    unassigned = [x for x in names if not (_split_of(x) or _SHARD.search(x))]
    if lost := [x for x in unassigned if _format_of(Path(x)) not in side_formats]:
        raise UserError(
            f"{folder} holds {_first_few(chosen)}, named after the split {split!r}, but also "
            f"{_first_few(lost)}, named after no split. Write `{folder}:{split}` to read only the former, or "
            "choose files with a glob."
        )


def _split_of(name: str) -> str | None:
    """Returns the split that a file or a sheet is named after, if any."""
    if (shard := _SHARD.search(name)) and _SPLIT.match(shard[1]):
        return _SYNONYMS.get(shard[1], shard[1])
    words = [x[0] for x in _SPLIT.finditer(name.lower())]
    return _SYNONYMS.get(words[-1], words[-1]) if words else None


def _usual_split_of(name: str) -> str | None:
    """Returns the split that a file is named after, mapping a variant such as `train_sft` to `train`."""
    return _split_of(_split_of(name) or "")


def _no_split(folder: Path, split: str, splits: list[str]) -> UserError:
    advice = f"Write `{folder}:SPLIT` with one of {splits}, or a glob." if splits else "Leave the split out."
    return UserError(f"{folder} has no split {split!r}. {advice}")
