"""What the Hopper kernels need of the compiler, read from its output."""

import re

from tilewise._tools.inspect import analysis, sass

_REGISTER_OPERAND = re.compile(r"GMMA\S* R\d+, R(\d+),")
_DESTINATION = re.compile(r"^(?:@\S+ )?[A-Z][A-Z0-9_.]* (?:PT, )?R(\d+)\b")
_BARRIERS = re.compile(r"(%\w+) = ttg\.local_alloc .*x1xi64,")
_PASSED_TO_PARTITIONS = re.compile(r"ttg\.warp_specialize\(([^)]*)\)")


def hopper_facts(kernel):
    loops = sass.hot_loops(sass.parse(analysis.listing(kernel, "sass")))
    return {
        "spills": [len(loop.spills) for loop in loops],
        "serialised": [is_serialised([line.text for line in loop.instructions]) for loop in loops],
        "clobbered": [text for loop in loops for text in clobbered([line.text for line in loop.instructions])],
        "unguarded": unguarded_arrivals(kernel.asm["ptx"]),
        "abandoned": abandoned_barriers(kernel.asm["ttgir"], kernel.asm["ptx"]),
    }


def is_serialised(loop):
    """When ptxas serialises, it makes each wgmma a group of its own, and waits for it."""
    return all(text.endswith("gsb0") for text in loop if "GMMA" in text)


def clobbered(loop):
    """The instructions that write a register while a wgmma may still read it. ptxas before 13.3 can emit them."""
    found, groups = [], [set()]
    for text in loop:
        if "GMMA" in text:
            if operand := _REGISTER_OPERAND.search(text):
                groups[-1].update(range(int(operand[1]), int(operand[1]) + 4))
            if text.endswith("gsb0"):
                groups.append(set())
        elif text.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(text.split()[-1], 16) :]
        elif (written := _DESTINATION.match(text)) and any(int(written[1]) in group for group in groups):
            found.append(text)
    return found


def unguarded_arrivals(ptx):
    """One thread releases a slot for its whole warpgroup, so a barrier must stand between that and any use of it."""
    count, guarded = 0, False
    for line in ptx.splitlines():
        if re.search(r"\b(bar|barrier)(\.warp)?\.sync\b", line):
            guarded = True
        elif re.search(r"wgmma\.wait_group|ld\.shared|st\.shared|stmatrix", line):
            guarded = False
        elif re.search(r"(?<!async\.)mbarrier\.arrive(?!.*expect_tx)", line):
            count += not guarded
    return count


def abandoned_barriers(ttgir, ptx):
    """Barriers whose memory Triton may give to other data, which a switch between processes then corrupts.

    Those that partitions get live to the kernel's end. Without partitions, no thread may store to shared memory at all.
    """
    if partitions := _PASSED_TO_PARTITIONS.search(ttgir):
        return [name for name in _BARRIERS.findall(ttgir) if name not in partitions[1].split(", ")]
    return _BARRIERS.findall(ttgir) if re.search(r"st\.shared|stmatrix", ptx) else []
