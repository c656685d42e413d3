"""Runs a reward model on texts of uneven length, in batches of a few fixed shapes.

Each shape is one compiled program, and the host calls it as often as the texts need.
"""

import abc
import collections
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from rlhf_jax.arrays.batch import Sequences, pad
from rlhf_jax.arrays.bins import Bin, Lengths, Shape, pack
from rlhf_jax.arrays.buckets import bucket, power_of_two
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel.sharding import ROWS, axis_size, platform

# The tokens per device in a padded batch. A larger one is no faster, and wastes more when it is partly empty.
CPU_TOKENS, ACCELERATOR_TOKENS = 512, 8192
# Each width compiles the model again, so a width is added only if it saves `MIN_SAVING` of the padded tokens.
MAX_WIDTHS, MIN_SAVING = 4, 0.1

T = TypeVar("T")


class Text(NamedTuple):
    ids: list[int]
    types: Sequence[int] = ()  # token type ids, which are 0 where they are missing


class Group(NamedTuple):
    """Texts that start with the same `prefix`, which has at least one token."""

    prefix: list[int]
    suffixes: list[list[int]]

    @property
    def widths(self) -> tuple[int, int]:
        """The widths that the group needs. A score is read at the position after a suffix's last token."""
        return len(self.prefix), max(map(len, self.suffixes)) + 1


class _Pass(NamedTuple):
    args: tuple
    rows: dict[int, int]  # for each text in the batch, by its index, the row of the output that belongs to it


class Batcher(abc.ABC, Generic[T]):
    """Calls a jitted `fn(model, params, *arrays)` on batches of inputs. `fn` returns a row per text."""

    def __init__(self, fn: jax.stages.Wrapped) -> None:
        self.fn, self._is_compiled = fn, False

    def __call__(self, model: Transformer, params: Params, inputs: Sequence[T]) -> list[Any]:
        """Returns `fn`'s output for each text, on the host. The first call compiles every expected shape."""
        if not self._is_compiled:
            for args in self.empty_batches():
                self.fn.lower(model, params, *args).compile()
            self._is_compiled = True
        started = [(x.rows, self.fn(model, params, *x.args)) for x in self._passes(inputs)]
        outputs: dict[int, Any] = {}
        for rows, batch in started:
            on_host = jax.device_get(batch)
            outputs |= {i: jax.tree.map(operator.itemgetter(row), on_host) for i, row in rows.items()}
        return [outputs[index] for index in range(len(outputs))]

    @abc.abstractmethod
    def empty_batches(self) -> list[tuple]:
        """Returns the arrays of an empty batch of each expected shape."""

    @abc.abstractmethod
    def _passes(self, inputs: Sequence[T]) -> Iterator[_Pass]: ...


class TextBatcher(Batcher[Text]):
    """Batches whole texts as right-padded rows, for `fn(model, params, tokens, mask, types)`.

    A text is padded to the narrowest of `widths` that holds it, or else to its `bucket` within `limit`.
    Each width has one batch size, so the shape in which a text is computed never depends on the other texts.
    A device's batch has at most as many tokens as `rows` texts of the greatest width.
    """

    def __init__(self, fn: jax.stages.Wrapped, widths: Sequence[int], rows: int, limit: int) -> None:
        super().__init__(fn)
        self._widths, self._rows, self._limit = sorted(widths), rows, limit

    def empty_batches(self) -> list[tuple]:
        return [self._arrays([], width) for width in self._widths]

    def _passes(self, inputs: Sequence[Text]) -> Iterator[_Pass]:
        by_width = collections.defaultdict(list)
        for index, (ids, _) in enumerate(inputs):
            unexpected = min(bucket(len(ids)), self._limit)
            by_width[next((x for x in self._widths if x >= len(ids)), unexpected)].append(index)
        for width, indices in by_width.items():
            for start in range(0, len(indices), size := self._batch_size(width)):
                rows = {index: row for row, index in enumerate(indices[start : start + size])}
                yield _Pass(self._arrays([inputs[index] for index in rows], width), rows)

    def _batch_size(self, width: int) -> int:
        fitting = self._rows * max(self._widths, default=width) // width
        return axis_size(ROWS) * _useful_rows(width, fitting)

    def _arrays(self, texts: list[Text], width: int) -> tuple:
        ids, types = zip(*texts, *[Text([])] * (self._batch_size(width) - len(texts)), strict=True)
        return *pad(ids, width), pad(types, width)[0]


def best_widths(lengths: np.ndarray, widest: int) -> list[int]:
    """Returns `widest` and a few narrower widths, which together pad texts of these `lengths` least."""
    rounded = np.minimum(rounded_up(lengths), widest)

    def padded_tokens(widths: list[int]) -> int:
        return int(np.take(widths, np.searchsorted(widths, rounded)).sum())

    widths = [widest]
    while len(widths) < MAX_WIDTHS:
        best = min((sorted([*widths, x]) for x in np.unique(rounded).tolist()), key=padded_tokens)
        if padded_tokens(best) > (1 - MIN_SAVING) * padded_tokens(widths):
            break
        widths = best
    return widths


class GroupBatcher(Batcher[Group]):
    """Packs groups into `shapes` for `fn(model, params, sequences)`, so that they share their prefixes.

    `shapes` start with the widest. A group that is too long for that one is padded to powers of two within
    `limit`, in batches of at most `rows` texts per device.
    """

    def __init__(self, fn: jax.stages.Wrapped, shapes: Sequence[Shape], rows: int, limit: int) -> None:
        super().__init__(fn)
        self._shapes, self._rows, self._limit = tuple(shapes), rows, limit

    def empty_batches(self) -> list[tuple]:
        return [(_sequences({}, shape),) for shape in self._shapes]

    def _passes(self, inputs: Sequence[Group]) -> Iterator[_Pass]:
        # `pack` takes a [groups, size] table of lengths, and returns indices into the flattened table.
        size, devices = max(len(group.suffixes) for group in inputs), axis_size(ROWS)
        prefixes, suffixes = np.array([len(x.prefix) for x in inputs]), np.full((len(inputs), size), -1)
        chosen: dict[tuple[Shape, ...], np.ndarray] = collections.defaultdict(
            lambda: np.zeros((len(inputs), 1), bool)
        )
        for index, group in enumerate(inputs):
            suffixes[index, : len(group.suffixes)] = list(map(len, group.suffixes))
            chosen[self._shapes_for(group)][index] = True
        text_at = (np.cumsum(suffixes >= 0) - 1).tolist()

        def forward_pass(shape: Shape, bins: list[Bin]) -> _Pass:
            groups: dict[int, Group] = {}
            rows: dict[int, int] = {}
            for device, bin_rows in enumerate(bins):
                for row, cells in enumerate(bin_rows, device * shape.rows):
                    prefix, texts = inputs[cells[0] // size]
                    groups[row] = Group(prefix, [texts[cell % size] for cell in cells])
                    rows |= {text_at[cell]: row * shape.group + slot for slot, cell in enumerate(cells)}
            return _Pass((_sequences(groups, shape),), rows)

        for shapes, is_chosen in chosen.items():
            lengths = Lengths(prefixes, np.where(is_chosen, suffixes, -1))
            for shape, bins in zip(shapes, pack(lengths, shapes, devices, whole=False), strict=True):
                yield from (forward_pass(shape, bins[i : i + devices]) for i in range(0, len(bins), devices))

    def _shapes_for(self, group: Group) -> tuple[Shape, ...]:
        if self._shapes and all(np.less_equal(group.widths, self._shapes[0].widths)):
            return self._shapes
        prefix, suffix = (min(power_of_two(max(width, 32)), self._limit) for width in group.widths)
        size = min(len(group.suffixes), self._rows)
        return (Shape.padded(_useful_rows(prefix + size * suffix, self._rows // size), size, prefix, suffix),)


def _sequences(groups: dict[int, Group], shape: Shape) -> Sequences:
    """Pads the groups, which are given by row, to one batch. Other rows get a one-token prefix."""
    rows = [groups.get(row, Group([0], [])) for row in range(axis_size(ROWS) * shape.rows)]
    suffixes = [text for row in rows for text in row.suffixes + [[]] * (shape.group - len(row.suffixes))]
    # The model appends the last of the `response_width` positions itself.
    width = shape.response_width - 1
    tokens, mask = (x.reshape(len(rows), shape.group, width) for x in pad(suffixes, width))
    prefixes = pad([row.prefix for row in rows], shape.prompt_width, left=True)
    return Sequences(*prefixes, tokens, mask, mask, capacity=shape.capacity, rows_fit=True)  # type: ignore[arg-type]


def rounded_up(lengths: np.ndarray | int) -> np.ndarray:
    """Rounds lengths up to a positive multiple of 16."""
    return np.maximum(lengths + -lengths % 16, 16)


def _useful_rows(tokens: int, most: int) -> int:
    """Returns how many rows of this many `tokens` keep a device busy, from 1 to `most`."""
    return max(min((CPU_TOKENS if platform() == "cpu" else ACCELERATOR_TOKENS) // tokens, most), 1)
