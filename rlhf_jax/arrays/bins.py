"""Bin packing on the host: which responses share a microbatch, and which microbatch shapes a run compiles.

A microbatch has a fixed shape, so it costs the same however full it is. Large ones waste more in the last,
partly empty microbatch, and small ones more often pay for reading the weights. The best shape depends on the
lengths, so it is found by packing simulated batches. The shapes change speed and memory, not the results.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlhf_jax.arrays.batch import Capacity

MAX_SHAPES = 3  # each shape compiles the model once more
WORTH_A_SHAPE = 1.5  # the speed-up that justifies compiling another shape
TOLERANCE = 0.03  # the search ends when no shape can be faster by this share
NARROWEST = 64  # additional shapes are tried for the rows within this width, twice this width, and so on

Widths = tuple[int, int]  # of prompts and of responses
Bin = list[list[int]]  # one device's share of a microbatch: for each row, the indices of its responses


class Costs(NamedTuple):
    """What a model spends beyond its real tokens, as multiples of what one real token costs."""

    padding_time: float  # per position of padding in a microbatch's rows
    padding_memory: float
    overhead: float  # the time per microbatch to read the weights and accumulate their gradient
    # The share of the work that has separate buffers for prompts and for responses, such as the logits.
    unshared: float = 1


class Shape(NamedTuple):
    """One device's share of a microbatch: `rows` prompts, each with up to `group` responses.

    Every row and every response slot takes one token even if it is empty. The rooms count the tokens
    beyond those, which the rows share.
    """

    rows: int
    group: int
    prompt_width: int
    response_width: int
    prompt_room: int
    response_room: int
    room: int  # for prompts and responses together

    @classmethod
    def padded(cls, rows: int, group: int, prompt_width: int, response_width: int) -> "Shape":
        """Returns the shape that has room for all of its rows at full length."""
        rooms = rows * max(prompt_width - 1, 0), rows * group * max(response_width - 1, 0)
        return cls(rows, group, prompt_width, response_width, *rooms, sum(rooms))

    @property
    def widths(self) -> Widths:
        return self.prompt_width, self.response_width

    @property
    def rooms(self) -> tuple[int, int, int]:
        return self.prompt_room, self.response_room, self.room

    def with_rooms(self, rooms: Iterable[float]) -> "Shape":
        prompt, response, both = map(math.ceil, rooms)
        return self._replace(prompt_room=prompt, response_room=response, room=min(both, prompt + response))

    @property
    def packs(self) -> bool:
        return self != Shape.padded(self.rows, self.group, *self.widths)

    @property
    def capacity(self) -> Capacity:
        slots = self.rows * self.group
        parts = self.prompt_room + self.rows, self.response_room + slots
        return Capacity(*parts, *self.widths, self.room + self.rows + slots)

    def time(self, costs: Costs) -> float:
        """Returns the time of one microbatch, as a multiple of the time for one token."""
        return costs.overhead + self._size(costs.unshared, costs.padding_time)

    def memory(self, costs: Costs) -> float:
        """Returns the memory of the activations, as a multiple of that for one token."""
        return self._size(costs.unshared, costs.padding_memory)

    def _size(self, unshared: float, padding: float) -> float:
        spare = self.prompt_room + self.response_room - self.room
        tokens = self.rows * (1 + self.group) + self.room + unshared * spare
        padded = self.rows * (self.prompt_width + self.group * self.response_width)
        return tokens + padding * max(padded - tokens, 0)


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
    prompt_room, response_room, room = shape.rooms
    for _, prompt, responses in pending:
        while responses and len(rows) < shape.rows and prompt <= prompt_room:
            row: list[tuple[int, int]] = []
            free = min(response_room, room - prompt)
            for response in responses if not whole or _room(responses) <= free else ():
                if len(row) < shape.group and response[0] <= free:
                    row.append(response)
                    free -= response[0]
            if not row:
                break
            rows.append([index for _, index in row])
            responses[:] = [x for x in responses if x not in row]
            prompt_room, response_room = prompt_room - prompt, response_room - _room(row)
            room -= prompt + _room(row)
        if len(rows) == shape.rows:
            break
    return rows


def _room(responses: list[tuple[int, int]]) -> int:
    return sum(room for room, _ in responses)


# Choosing the shapes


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
        needs = np.column_stack([needs, needs[:, 2:].sum(1)])

        def time(shape: Shape, bins: Sequence[int] | np.ndarray) -> float:
            return float(weights @ bins) * shape.time(self.costs)

        def lower_bound(shape: Shape) -> float:
            offers = shape.rows, shape.rows * shape.group, *shape.rooms
            return time(shape, np.ceil((needs / np.maximum(offers, 1)).max(1) / self.devices) * self.devices)

        best = math.inf, self.largest
        for bound, shape in sorted((lower_bound(x), x) for x in self._candidates(needs, widths)):
            if bound >= (1 - TOLERANCE) * best[0]:
                break
            bins = [len(pack(batch, [shape], self.devices, self.whole)[0]) for batch in batches]
            best = min(best, (time(shape, bins), shape))
        return best

    def _candidates(self, needs: np.ndarray, widths: Widths) -> set[Shape]:
        """Returns shapes that hold the largest batch, at mean lengths, in 1, 2, 3, 4, 6, ... microbatches.

        `needs` [batches, 5] has each batch's prompts, its responses, and its need for each of the rooms.
        """
        group, total = self.batches[0].responses.shape[1], needs[:, 1].max() / self.devices
        smallest = Shape.padded(1, group if self.whole else 1, *widths)
        if not total:
            return {smallest}
        prompts, _, *per_response = needs.sum(0) / needs[:, 1].sum()
        counts = {n for k in range(int(total).bit_length() + 1) for n in (2**k, 3 * 2**k // 2)}

        shapes = set()
        for count, margin, spare in itertools.product(counts, (1, 1.1, 1.2, 1.35), (1, 1.5, 3)):
            held = total / count * margin  # the number of responses that the shape has room for
            slots = min(held * spare, total)
            in_a_row = group if self.whole else min(math.ceil(slots), group)
            full = Shape.padded(max(math.ceil(round(slots * prompts, 3)), 1), in_a_row, *widths)
            prompt, response, room = held * np.array(per_response)
            # Either part may take a third of the other's usual room, or the two may have fixed shares.
            for rooms in ((room - response / 1.5, room - prompt / 1.5, room), (prompt, response, math.inf)):
                shapes |= {full, full.with_rooms(np.clip(rooms, smallest.rooms, full.rooms))}
        return {smallest} | {x for x in shapes if x.memory(self.costs) <= self.largest.memory(self.costs)}
