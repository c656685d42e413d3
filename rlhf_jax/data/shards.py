"""Resolves a path, a folder or a glob to data files, and refuses incomplete or mixed sets of files."""

import fnmatch
import functools
import glob
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from rlhf_jax.errors import UserError

FORMATS = (
    ".jsonl",
    ".ndjson",
    ".json",
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".xlsx",
    ".parquet",
    ".arrow",
    ".feather",
)
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd")
SUFFIXES = FORMATS + COMPRESSIONS
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)(?![a-z])")
_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(("val", "valid", "dev"), "validation")
_SHARD = re.compile(r"([^/]*)-\d+-of-(\d+)[^/]*$")  # as the hub names them: train_sft-00000-of-00002.parquet
_COUNTED = re.compile(r"(.*?)([0-9]{1,6})([-_]of[-_]([0-9]{1,6}))(?![0-9])(.*)")  # part-2-of-3.jsonl
# train-002.jsonl or shard_2.jsonl. A bare number, as in 002.json, may be the id of a document.
_NUMBERED = re.compile(r"(.*?(?:(?:part|shard|chunk)[-_.]?|[^0-9](?=0[0-9]{2,5}\.)))([0-9]{1,6})([-_.].*)")
_NOT_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)\.|~\$", re.IGNORECASE)
_UNFINISHED = (".part", ".partial", ".crdownload", ".incomplete")
_warn_once = functools.cache(logging.getLogger("rlhf_jax").warning)  # a folder is listed more than once


class Shard(NamedTuple):
    path: Path
    sheet: str | None = None
    # "name" if the user named the file or it is named after the split; "folder" if the whole folder is read.
    chosen_by: Literal["name", "glob", "folder"] = "name"


def format_of(path: Path) -> str:
    """Returns the file's suffix, ignoring a compression suffix such as `.gz`."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSIONS else name).suffix


def are_paths(values: object) -> bool:
    """Returns True if `values` is a list of paths, not of bare prompts. Raises if it could be either."""
    if not (isinstance(values, list | tuple | set) and values and all(map(_is_path, values))):
        return False
    if all(isinstance(x, str) and "/" not in x and not _has_suffix(x) for x in values):
        first = min(values)
        raise UserError(
            f"{first!r} could be a prompt or a path. Write {{'prompt': {first!r}}} or Path({first!r})."
        )
    return True


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) or ".xlsx:" in name.lower()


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


def find(name: str, split: str) -> list[Shard]:
    """Returns the files of `FILE`, `BOOK.xlsx:SHEET`, `FOLDER[:SPLIT]` or a glob; empty if there are none."""
    if os.path.exists(name := os.path.expanduser(name)):
        return _at(Path(name), split)
    place, _, part = name.rpartition(":")
    if os.path.isdir(place):
        return _in_folder(Path(place), part, required=True)
    if os.path.isfile(place) and format_of(Path(place)) == ".xlsx":
        return [Shard(Path(place), part)]
    return _matching(name, split) if glob.has_magic(name) else []


def _matching(name: str, split: str) -> list[Shard]:
    root = next((x for x in Path(name).parents if os.path.isdir(x)), Path())  # not treated as a glob
    pattern = Path(name).relative_to(root)
    matches = _in_order(glob.glob(str(pattern), root_dir=root, recursive=True))
    parents = {parent for x in matches for parent in Path(x).parents}  # `**` matches a folder and its files
    matches = [x for x in matches if Path(x) not in parents]
    examples = {other: x for x in reversed(matches) if (other := _usual_split_of(x))}
    for other in examples.keys() - {split, _usual_split_of(str(pattern))}:
        if "train" in (split, other) or len(examples) > 1:
            raise UserError(
                f"{name} is to give the split {split!r}, but matches {examples[other]}, which is named after "
                f"the split {other!r}. Narrow the glob, rename the file, or list the files in Python."
            )
    _check_complete([root / x for x in matches], name, pattern.name)
    shards = [shard for x in matches for shard in _at(root / x, split)]
    return [shard._replace(chosen_by="glob") for shard in shards]


def _at(path: Path, split: str) -> list[Shard]:
    return _in_folder(path, split) if path.is_dir() else [Shard(path)]


def _in_folder(folder: Path, split: str, required: bool = False) -> list[Shard]:
    """Returns a folder's data files for one split. `required` means that the user wrote `FOLDER:SPLIT`."""
    if (folder / "dataset_dict.json").is_file():  # `save_to_disk` wrote this
        splits = _listed(folder / "dataset_dict.json", "splits")
        if split not in splits:
            raise _no_split(folder, split, splits)
        return [Shard(path) for path in _saved_files(folder / split)]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file() and not required:
        return [Shard(path, chosen_by="folder") for path in _saved_files(folder)]
    names = _in_order(
        x for x in glob.glob("**", root_dir=folder, recursive=True) if not (folder / x).is_dir()
    )
    data = [x for x in names if format_of(Path(x)) in FORMATS and not _NOT_DATA.match(Path(x).name)]
    if not data:
        raise UserError(f"{folder} holds no file that ends in {', '.join(FORMATS)}.")
    if (splits := sorted(set(filter(None, map(split_of, data))))) or required:
        if split not in splits:
            raise _no_split(folder, split, splits)
        if not required:
            _check_all_assigned(folder, data, split)
        data = [x for x in data if split_of(x) == split]
    if len(kinds := sorted({f"{Path(x).parent / '*'}{format_of(Path(x))}" for x in data})) > 1:
        raise UserError(f"{folder} holds {_some(kinds)}. Choose with a glob, as in `{folder / kinds[0]}*`.")
    unread = _in_order({*names} - {*data})
    if unfinished := [x for x in unread if x.endswith(_UNFINISHED) and split_of(x) in (split, None)]:
        raise UserError(f"{folder / unfinished[0]} is an unfinished download. Finish it, or remove it.")
    _check_complete([folder / x for x in data], str(folder))
    if unread:
        _warn_once(f"{folder}: reading {_some(data)}, but not {_some(unread)}.")
    return [Shard(folder / x, chosen_by="name" if splits else "folder") for x in data]


def _saved_files(folder: Path) -> list[Path]:
    return [folder / x["filename"] for x in _listed(folder / "state.json", "_data_files")]


def _check_all_assigned(folder: Path, names: list[str], split: str) -> None:
    """Refuses a folder in which only some data files are named after a split, as the others would be lost."""
    chosen = [x for x in names if split_of(x) == split]
    side_formats = {".json", ".txt"} - {format_of(Path(x)) for x in chosen}  # for statistics, notes and so on
    unassigned = [x for x in names if not (split_of(x) or _SHARD.search(x))]
    if lost := [x for x in unassigned if format_of(Path(x)) not in side_formats]:
        raise UserError(
            f"{folder} holds {_some(chosen)}, named after the split {split!r}, but also {_some(lost)}, named "
            f"after no split. Write `{folder}:{split}` to read only the former, or choose files with a glob."
        )


def _check_complete(paths: Sequence[Path], source: str, pattern: str = "*") -> None:
    """Refuses numbered shards with one missing or one present twice.

    A shard whose name would not match the glob `pattern` was left out on purpose.
    """
    if twice := {x.with_suffix("") for x in paths if x.suffix in COMPRESSIONS} & {*paths}:
        raise UserError(f"{source} has {min(twice)} both compressed and unpacked. Choose one with a glob.")
    if absent := next((x for x in missing(paths) if fnmatch.fnmatchcase(x.name, pattern)), None):
        raise UserError(
            f"{source} lacks the shard {absent.name}. Fetch it, or name the shards that you want without a "
            "`*` in place of their numbers, as in `part-0000[02]-of-00003.jsonl`."
        )


def missing(paths: Sequence[Path]) -> Iterator[Path]:
    """Yields the paths of missing shards, inferred from a stated total or from a gap in the numbering."""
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
            start = int(last == total or is_unpadded)  # some programs count from 1
            expected = range(start, start + total)
        else:
            expected = range(first, last if first <= 1 else 0)  # other numbers may be dates or ids
        digits, suffix = len(present[first][2]), present[first].string[present[first].end(2) :]
        yield from (folder / f"{prefix}{i:0{digits}}{suffix}" for i in expected if i not in present)


def split_of(name: str) -> str | None:
    """Returns the split that a file or a sheet is named after, if any."""
    if (shard := _SHARD.search(name)) and _SPLIT.match(shard[1]):
        return _SYNONYMS.get(shard[1], shard[1])
    words = [x[0] for x in _SPLIT.finditer(name.lower())]
    return _SYNONYMS.get(words[-1], words[-1]) if words else None


def _usual_split_of(name: str) -> str | None:
    """Like `split_of`, but a variant such as `train_sft` counts as `train`."""
    return split_of(split_of(name) or "")


def _no_split(folder: Path, split: str, splits: list[str]) -> UserError:
    advice = f"Write `{folder}:SPLIT` with one of {splits}, or a glob." if splits else "Leave the split out."
    return UserError(f"{folder} has no split {split!r}. {advice}")


def _listed(path: Path, key: str) -> list:
    try:
        return json.loads(path.read_bytes())[key]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is not as `save_to_disk` writes it: {error!r}") from None


def _in_order(names: Iterable[str]) -> list[str]:
    """Sorts names in natural order, so that `part-2` comes before `part-10`."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda x: x[0].zfill(20), name), name))


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if names[10:] else "")
