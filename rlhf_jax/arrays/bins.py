"""Bin packing on the host: which responses share a microbatch, and which microbatch shapes a run compiles.

A microbatch has a fixed shape, so it costs the same however full it is. Large ones waste more in the last,
partly empty microbatch, and small ones more often pay for reading the weights. The best shape depends on the
lengths, so it is found by packing simulated batches. The shapes change speed and memory, not the results.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlhf_jax.arrays.batch import Capacity

MAX_SHAPES = 3  # each shape compiles the model once more
WORTH_A_SHAPE = 1.5  # the speed-up that justifies compiling another shape
NARROWEST = 64  # additional shapes are tried for the rows within this width, twice this width, and so on

Widths = tuple[int, int]  # of prompts and of responses
Bin = list[list[int]]  # one device's share of a microbatch: for each row, the indices of its responses


class Shape(NamedTuple):
    """One device's share of a microbatch: `rows` prompts, each with up to `group` responses.

    Every row and every response slot takes one token even if it is empty. `prompt_room` and `response_room`
    count the tokens beyond those, which the rows share.
    """

    rows: int
    group: int
    prompt_width: int
    response_width: int
    prompt_room: int
    response_room: int

    @classmethod
    def padded(cls, rows: int, group: int, prompt_width: int, response_width: int) -> "Shape":
        """Returns the shape that has room for all of its rows at full length."""
        rooms = rows * max(prompt_width - 1, 0), rows * group * max(response_width - 1, 0)
        return cls(rows, group, prompt_width, response_width, *rooms)

    @property
    def widths(self) -> Widths:
        return self.prompt_width, self.response_width

    @property
    def packs(self) -> bool:
        return self != Shape.padded(self.rows, self.group, *self.widths)

    @property
    def capacity(self) -> Capacity:
        tokens = self.prompt_room + self.rows, self.response_room + self.rows * self.group
        return Capacity(*tokens, *self.widths)

    def size(self, padding_cost: float) -> float:
        """Returns the cost in tokens, if a position of padding costs `padding_cost` times a real token."""
        tokens = self.prompt_room + self.response_room + self.rows * (1 + self.group)
        padded = self.rows * (self.prompt_width + self.group * self.response_width)
        return tokens + padding_cost * max(padded - tokens, 0)


class Lengths(NamedTuple):
    """The lengths of a batch's sequences, in tokens."""

    prompts: np.ndarray  # [B]
    responses: np.ndarray  # [B, G], or -1 for a response that is left out

    def rooms(self, response_width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the room that each prompt and each response takes.

        A response also needs the position after its last token, unless it fills the width.
        """
        return np.maximum(self.prompts - 1, 0), np.minimum(self.responses, max(response_width - 1, 0))

    def narrowest(self, all_widths: Sequence[Widths], whole: bool) -> np.ndarray:
        """Returns the index of the last of `all_widths` that fits each response, or its `whole` group."""
        index = np.zeros(self.responses.shape, int)
        for prompt, response in all_widths[1:]:
            fits = (self.prompts[:, None] <= prompt) & (self.rooms(all_widths[0][1])[1] < response)
            index += fits.all(1, keepdims=True) if whole else fits
        return index


# Packing one batch


class _Group(NamedTuple):
    """A prompt, and those of its responses that need the same shape and are still to be packed."""

    shape: int  # the index of the narrowest shape that is wide enough
    prompt: int  # the room that the prompt takes
    responses: list[tuple[int, int]]  # the room that each takes, and its index


def pack(lengths: Lengths, shapes: Sequence[Shape], devices: int, whole: bool) -> list[list[Bin]]:
    """Packs a batch by first-fit decreasing. Returns the bins of each shape, `devices` per microbatch.

    `shapes` are ordered from the widest, which has the batch's widths. With `whole`, a prompt's responses
    stay together and in order. Otherwise they may be spread over several bins, each of which has the prompt.
    """
    pending = sorted(_groups(lengths, shapes, whole), key=lambda x: (x.shape, -x.prompt - _room(x.responses)))
    bins: list[list[Bin]] = [[] for _ in shapes]
    while pending:
        index = pending[0].shape
        bins[index] += [_fill(shapes[index], pending, whole) for _ in range(devices)]
        pending = [x for x in pending if x.responses]
    return bins


def _groups(lengths: Lengths, shapes: Sequence[Shape], whole: bool) -> Iterator[_Group]:
    narrowest = lengths.narrowest([x.widths for x in shapes], whole).tolist()
    prompts, rooms = (x.tolist() for x in lengths.rooms(shapes[0].response_width))
    for row, (prompt, group) in enumerate(zip(prompts, rooms, strict=True)):
        by_shape: dict[int, list[tuple[int, int]]] = {}
        for column, room in enumerate(group):
            if room >= 0:
                by_shape.setdefault(narrowest[row][column], []).append((room, row * len(group) + column))
        for index, responses in by_shape.items():
            yield _Group(index, prompt, responses if whole else sorted(responses, reverse=True))


def _fill(shape: Shape, pending: list[_Group], whole: bool) -> Bin:
    """Fills one bin, and removes the responses that it took from their groups."""
    rows: Bin = []
    prompt_room, room = shape.prompt_room, shape.response_room
    for _, prompt, responses in pending:
        while len(rows) < shape.rows and prompt <= prompt_room and not (whole and _room(responses) > room):
            row = []
            for response in list(responses):
                if len(row) < shape.group and response[0] <= room:
                    responses.remove(response)
                    room -= response[0]
                    row.append(response[1])
            if not row:
                break
            rows.append(row)
            prompt_room -= prompt
        if len(rows) == shape.rows:
            break
    return rows


def _room(responses: list[tuple[int, int]]) -> int:
    return sum(room for room, _ in responses)


# Choosing the shapes


class Costs(NamedTuple):
    """A model's costs other than real tokens. Each is a multiple of what one real token costs."""

    padding_time: float  # per position of padding in a microbatch's rows
    padding_memory: float
    overhead: float  # the time per microbatch to read the weights and accumulate their gradient


class Simulation(NamedTuple):
    """Finds the shapes in which typical `batches` take the least time."""

    batches: list[Lengths]
    devices: int
    whole: bool
    costs: Costs
    largest: Shape  # no shape may need more memory than this one, which has the batch's widths

    def best_shapes(self) -> tuple[Shape, ...]:
        """Returns a shape of full width, followed by narrower ones if most rows are far shorter."""
        waste, shapes = self._shapes_for([self.largest.widths])
        while waste > WORTH_A_SHAPE and len(shapes) < MAX_SHAPES:
            all_widths = [x.widths for x in shapes]
            trials = [self._shapes_for([*all_widths, x]) for x in self._narrower(all_widths[-1])]
            if not trials or min(trials)[0] * WORTH_A_SHAPE > waste:
                break
            waste, shapes = min(trials)
        return shapes

    def _narrower(self, widths: Widths) -> set[Widths]:
        """Returns widths to try: for each power of two, a little more than the longest rows within it."""

        def width(lengths: np.ndarray, limit: int) -> int:
            return math.ceil(1.15 * (lengths.max(where=lengths < limit, initial=0) + 1))

        prompts, responses = (np.concatenate(x) for x in zip(*self.batches, strict=True))
        limits = (NARROWEST * 2**n for n in range(int(math.log2(max(*widths, 1) / NARROWEST))))
        return {(min(width(prompts, x), widths[0]), min(width(responses, x), widths[1])) for x in limits}

    def _shapes_for(self, all_widths: list[Widths]) -> tuple[float, tuple[Shape, ...]]:
        """Returns the waste, and the best shape for the responses that need each of `all_widths`.

        The waste is a batch's time over that of a single microbatch which fits it exactly, on average.
        """
        tokens = np.array([x.prompts.sum() + x.responses.sum() for x in self.batches])
        weights = 1 / (tokens + self.costs.overhead * self.devices) / len(self.batches)
        choices = []
        for index, widths in enumerate(all_widths):
            batches = []
            for batch in self.batches:
                responses = np.where(batch.narrowest(all_widths, self.whole) == index, batch.responses, -1)
                kept = (responses >= 0).any(1)
                batches.append(Lengths(batch.prompts[kept], responses[kept]))
            choices.append(self._fastest(batches, weights, widths))
        wastes, shapes = zip(*choices, strict=True)
        return sum(wastes), shapes

    def _fastest(self, batches: list[Lengths], weights: np.ndarray, widths: Widths) -> tuple[float, Shape]:
        """Returns the least weighted time of `batches` in a shape with these widths, and that shape."""
        rooms = (x.rooms(widths[1]) for x in batches)
        needs = np.array([(len(p), (r >= 0).sum(), p.sum(), r[r >= 0].sum()) for p, r in rooms])

        def time(shape: Shape, bins: Sequence[int] | np.ndarray) -> float:
            return float(weights @ bins) * (self.costs.overhead + shape.size(self.costs.padding_time))

        def lower_bound(shape: Shape) -> float:
            offers = shape.rows, shape.rows * shape.group, shape.prompt_room, shape.response_room
            return time(shape, np.ceil((needs / np.maximum(offers, 1)).max(1) / self.devices) * self.devices)

        best = math.inf, self.largest
        for bound, shape in sorted((lower_bound(x), x) for x in self._candidates(needs, widths)):
            if bound >= best[0]:
                break
            bins = [len(pack(batch, [shape], self.devices, self.whole)[0]) for batch in batches]
            best = min(best, (time(shape, bins), shape))
        return best

    def _candidates(self, needs: np.ndarray, widths: Widths) -> set[Shape]:
        """Returns shapes that hold the largest batch, at mean lengths, in 1, 2, 3, 4, 6, ... microbatches.

        `needs` [batches, 4] counts each batch's prompts and responses, and then the room that they take.
        """
        group, total = self.batches[0].responses.shape[1], needs[:, 1].max() / self.devices
        smallest = Shape.padded(1, group if self.whole else 1, *widths)
        if not total:
            return {smallest}
        prompts, _, prompt_room, response_room = needs.sum(0) / needs[:, 1].sum()  # each per response
        counts = {n for k in range(int(total).bit_length() + 1) for n in (2**k, 3 * 2**k // 2)}

        shapes, memory = {smallest}, self.largest.size(self.costs.padding_memory)
        for count, margin, spare in itertools.product(counts, (1, 1.12, 1.3), (1, 1.5, 3)):
            held = total / count * margin  # the number of responses that the shape has room for
            slots = min(held * spare, total)
            in_a_row = group if self.whole else min(math.ceil(slots), group)
            full = Shape.padded(max(math.ceil(round(slots * prompts, 3)), 1), in_a_row, *widths)
            packed = full._replace(
                prompt_room=_clipped(held * prompt_room, smallest.prompt_room, full.prompt_room),
                response_room=_clipped(held * response_room, smallest.response_room, full.response_room),
            )
            shapes |= {x for x in (packed, full) if x.size(self.costs.padding_memory) <= memory}
        return shapes


def _clipped(tokens: float, lowest: int, highest: int) -> int:
    return min(max(math.ceil(tokens), lowest), highest)
