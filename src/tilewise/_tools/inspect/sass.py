"""Reads a disassembly, and finds the loops that do the work."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+((?:@\S+\s+)?([A-Z][A-Z0-9_]*).*?)\s*;")
_TARGET = re.compile(r"0x([0-9a-f]+)$")


class Instruction(NamedTuple):
    address: int
    opcode: str
    text: str


class Loop(NamedTuple):
    instructions: tuple[Instruction, ...]

    @property
    def mix(self) -> dict[str, int]:
        """The count of each opcode, commonest first."""
        return dict(collections.Counter(instruction.opcode for instruction in self.instructions).most_common())

    @property
    def spills(self) -> list[Instruction]:
        """Loads from local memory and stores to it."""
        return [instruction for instruction in self.instructions if instruction.opcode in ("LDL", "STL")]

    @property
    def tensor_core_instructions(self) -> int:
        return sum(instruction.opcode.endswith("MMA") for instruction in self.instructions)


def parse(disassembly: str) -> list[Instruction]:
    """From the output of `cuobjdump -sass`."""
    return [Instruction(int(address, 16), opcode, text) for address, text, opcode in _LINE.findall(disassembly)]


def hot_loops(code: Sequence[Instruction]) -> list[Loop]:
    """The innermost loops that use the tensor cores. Without such, those with fp32 products, or else with loads."""
    # A wait on a barrier is laid out after the kernel's end and jumps back, which looks like a loop around an EXIT.
    loops = [loop for loop in _loops(code) if not any(line.text == "EXIT" for line in loop.instructions)]
    for endings in (("MMA",), ("FFMA",), ("LDG", "LDGSTS")):
        if working := [loop for loop in loops if any(opcode.endswith(endings) for opcode in loop.mix)]:
            return [loop for loop in working if not any(_encloses(loop, other) for other in working)]
    return []


def _loops(code: Sequence[Instruction]) -> list[Loop]:
    jumps = [(_TARGET.search(line.text), line.address) for line in code if line.opcode == "BRA"]
    spans = sorted((int(target[1], 16), end) for target, end in jumps if target and int(target[1], 16) < end)
    return [Loop(tuple(line for line in code if start <= line.address <= end)) for start, end in spans]


def _encloses(outer: Loop, inner: Loop) -> bool:
    first, last = outer.instructions[0].address, outer.instructions[-1].address
    return outer is not inner and first <= inner.instructions[0].address and inner.instructions[-1].address <= last
