"""Says in plain words what bounds a kernel, and what Nsight's advice means for it."""

from typing import NamedTuple

from tilewise._tools.profile.counters import Counters, added, conflict_share, longest_first

# Per cent. Pipes that take turns seldom pass 80, so a unit this busy is the one to relieve first.
BUSY = 60
MANY_CONFLICTS = 25
# Spilled bytes as a share of the bytes asked of L2.
HEAVY_SPILLS = 0.1


class Unit(NamedTuple):
    name: str
    remedy: str


UNITS = {
    "tensor": Unit("tensor cores", "Only fewer products or a narrower type will gain much."),
    "fma": Unit("fp32 units", "Move the products to the tensor cores."),
    "special": Unit("exponentials", "Each score needs one, so skip the scores that are hidden."),
    "issue": Unit("instruction issue", "Run fewer instructions for each score: masks, conversions and addresses."),
    "shared": Unit("shared memory", "Use each loaded value more often, by larger tiles or tensor cores."),
    "l2": Unit("L2", "Larger tiles of queries read the keys and values less often."),
    "hbm": Unit("HBM", "If it moves much more than its inputs and output, fuse its steps; if not, it is at the limit."),
}
STALLS = {
    "long_scoreboard": "a load from global memory, or a barrier that stands for one",
    "short_scoreboard": "a load from shared memory, or an exponential",
    "mio_throttle": "room in the queue to shared memory and the special-function units",
    "lg_throttle": "room in the queue to global memory",
    "math_pipe_throttle": "a busy arithmetic unit",
    "gmma": "the tensor cores",
    "barrier": "the program's other warps, at a barrier",
    "membar": "a memory fence",
    "wait": "the result of the instruction before",
    "not_selected": "their turn, while another warp runs",
    "no_instruction": "instructions that are not in the cache",
    "branch_resolving": "the target of a branch",
    "dispatch_stall": "the dispatcher",
    "sleeping": "the end of a sleep",
}


class Verdict(NamedTuple):
    bound: str
    sentences: list[str]


def judge(counters: Counters) -> Verdict:
    busy = {unit: share for unit, share in counters["busy"].items() if share is not None}
    if not busy:
        return Verdict("unknown", ["The GPU reported no utilisation, so nothing can be said of the bound."])
    unit = max(busy, key=busy.__getitem__)
    name, remedy = UNITS[unit]
    programs, sms = counters["programs"], counters["sms"]
    conflicts = conflict_share(counters) or 0
    if busy[unit] < BUSY and programs and sms and programs < sms * BUSY / 100:
        bound = "too few programs"
        sentences = [f"It has {programs:.0f} programs for {sms:.0f} SMs, so the rest idle. Split the work further."]
    elif busy[unit] < BUSY:
        bound = "latency"
        sentences = [
            f"No unit is near its peak; the busiest is {name}, at {busy[unit]:.0f}%. It is bound by latency: "
            "overlap loads, products and softmax, or fit more warps on an SM."
        ]
    elif unit == "shared" and conflicts >= MANY_CONFLICTS:
        bound = "bank conflicts"
        sentences = [f"It is bound by shared memory, at {busy[unit]:.0f}% of peak."]
    else:
        bound = name
        sentences = [f"It is bound by {name}, at {busy[unit]:.0f}% of peak. {remedy}"]
    if conflicts >= MANY_CONFLICTS and unit == "shared":
        sentences.append(f"Bank conflicts take {conflicts:.0f}% of shared memory's cycles. Swizzle or pad the tiles.")
    if counters["stalls"]:
        reason, share = longest_first(counters["stalls"])[0]
        sentences.append(f"Warps spend {share:.0f}% of their time waiting for {STALLS.get(reason, reason)}.")
    spilled = added(counters, "spill_read", "spill_written")
    if spilled and spilled > HEAVY_SPILLS * (counters["l2_bytes"] or 0):
        sentences.append(f"It moves {spilled / 1e6:.3g} MB through local memory: registers spill. Use a smaller tile.")
    return Verdict(bound, sentences)


def meaning_of(rule: str, counters: Counters) -> str | None:
    """What one of Nsight's rules amounts to for this kernel. Each rule sees one counter, and not the bound."""
    bound = judge(counters).bound
    waits = bound in ("latency", "too few programs")
    if rule in ("TheoreticalOccupancy", "AchievedOccupancy", "Occupancy"):
        if bound == "latency":
            limit = " and ".join(counters["occupancy_limit"]) or "the launch"
            return f"Worth trying: more warps would cover the waits. Their number is held down by {limit}."
        return f"Leave it for now: the bound is {bound}, which more warps on an SM would not move."
    if rule in ("IssueSlotUtilization", "CPIStall"):
        if waits:
            return "This matters: no unit is full, so the time goes to these waits."
        return f"A symptom: warps queue because the bound is {bound}. Relieve that first."
    if rule == "LaunchConfiguration":
        if bound == "too few programs":
            return "This is the main fault. Split queries, or when decoding keys, among more programs."
        return "It costs at most the last wave. One program an SM is by design in a persistent kernel."
    if rule == "HighPipeUtilization":
        if (counters["busy"]["tensor"] or 0) < 1:
            return "The tensor cores are idle. Products in 16 bits would use them."
        return "It names one pipe, but attention needs the tensor cores and the softmax's pipes busy at once."
    if rule == "ThreadDivergence":
        return "Expected where one thread starts a TMA copy or signals a barrier. It matters only in the softmax."
    if rule == "SOLBottleneck":
        return f"Its 'memory' counts shared memory and the caches as well as HBM. Unit by unit, the bound is {bound}."
    return None
