"""Reads a compiled program's HLO text, to count the kernels and the collectives in a loop."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# HLO operations that launch no kernel. `while` is not listed, as `HloProgram.loops` replaces it by its body.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "partition-id")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?[\w.\-]+ = (.*?) ([\w\-]+)\((.*)$", re.M)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computation)=%?([\w.\-]+)")


class Instruction(NamedTuple):
    result: str  # the output's type, such as `bf16[8,128]{1,0}`, or a tuple of such types
    operation: str
    rest: str  # the instruction's operands and attributes, as text

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", self.result)
        return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", x))) for bits, x in arrays)


class HloProgram:
    def __init__(self, text: str) -> None:
        computations = re.findall(r"^(?:ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.S | re.M)
        self._computations = {name: _instructions(body) for name, body in computations}

    def loops(self, scope: str) -> list[list[Instruction]]:
        """Returns the HLO instructions in the body of each loop directly inside `jax.named_scope(scope)`.

        The body of a nested loop is included once.
        """
        in_scope = re.compile(rf'op_name="[^"]*\b{scope}\)*/while"')
        loops = (x for body in self._computations.values() for x in body if x.operation == "while")
        return [list(self._executed(_CALLED.findall(x.rest))) for x in loops if in_scope.search(x.rest)]

    def _executed(self, names: list[str]) -> Iterator[Instruction]:
        for x in (x for name in names for x in self._computations[name]):
            if x.operation in ("while", "call", "async-start"):
                yield from self._executed(_CALLED.findall(x.rest))
            else:
                yield x


def _instructions(body: str) -> list[Instruction]:
    return [Instruction(*parts) for parts in _INSTRUCTION.findall(body)]


def kernel_count(instructions: list[Instruction]) -> int:
    return sum(x.operation not in _FREE and not x.operation.endswith("-done") for x in instructions)


def collectives(instructions: list[Instruction]) -> list[Instruction]:
    """Returns the collective operations. Each one's `bytes` is the size of its result on one device."""
    return [x for x in instructions if x.operation.removesuffix("-done") in COLLECTIVES]
