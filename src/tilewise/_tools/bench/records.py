"""What a benchmark run found, the figures that follow from it, and its form in a result file."""

import statistics
import unicodedata
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tilewise._tools.bench import results
from tilewise._tools.bench.contenders import OURS, in_order
from tilewise._tools.bench.suites import SUITES
from tilewise._tools.bench.workloads import Workload
from tilewise._tools.forms import COUNT, ERROR, POSITIVE, Closed, Named, Nullable, Number, OneOf

KIND, VERSION = "bench", 1
MAX_SUSTAINED_S = 600
OK, WRONG, FAILED, UNSUPPORTED, OUT_OF_MEMORY = "ok", "wrong", "failed", "cannot run", "out of memory"

_WORKLOAD = Closed(
    dict.fromkeys(("batch", "heads", "kv_heads", "queries", "keys", "dim", "v_dim"), COUNT)
    | {"dtype?": str, "causal?": bool, "call?": str, "step?": str, "window?": Nullable(COUNT)}
    | {"option?": Nullable(str), "lengths?": [COUNT], "host?": bool, "pattern?": Nullable(str)}
    | {"page_size?": Nullable(COUNT), "table_keys?": Nullable(COUNT), "query_lengths?": [COUNT]}
    | {"fp8_cache?": bool, "tree?": bool, "top_k?": Nullable(COUNT)}
)
_OUTCOME = {
    "peer?": bool,
    "status?": OneOf((OK, WRONG, FAILED, UNSUPPORTED, OUT_OF_MEMORY)),
    "reason?": Nullable(str),
    "backend?": Nullable(str),
    "fp8?": bool,
    "error?": ERROR,
    "peak_bytes?": Nullable(COUNT),
    "extra_bytes?": Nullable(COUNT),
    "ms?": [POSITIVE],
    "sustained_ms?": [POSITIVE],
}
_RECORD = {
    "suite": str,
    "workload": _WORKLOAD,
    "outcomes": Named(_OUTCOME),
    "versus?": Nullable(str),
    "paper_tflops?": Nullable(POSITIVE),
    "sdpa_difference?": ERROR,
    "visible_scores?": Nullable(COUNT),
    "sustained_s?": Nullable(Number(0, MAX_SUSTAINED_S)),
}
_RUN = {"complete?": bool, "absent?": Named(str), "read_gbps?": Nullable(POSITIVE), "records": [_RECORD]}


@dataclass
class Outcome:
    """One contender on one workload. `ms` has a time for each run, and `sustained_ms` for each sustained turn."""

    peer: bool = False
    status: str = OK
    reason: str | None = None
    backend: str | None = None
    fp8: bool = False
    error: float | None = None
    peak_bytes: int | None = None
    extra_bytes: int | None = None
    ms: list[float] = field(default_factory=list)
    sustained_ms: list[float] = field(default_factory=list)

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.ms) if self.ms else None


@dataclass
class Record:
    """One workload. `versus` names the workload of the same suite that its time is set against.

    `visible_scores` is what its pattern leaves visible, in all sequences and heads. `sustained_s` is the length of a
    sustained turn.
    """

    suite: str
    workload: Workload
    outcomes: dict[str, Outcome]
    versus: str | None = None
    paper_tflops: float | None = None
    sdpa_difference: float | None = None
    visible_scores: int | None = None
    sustained_s: float | None = None

    @property
    def sustained(self) -> "Record | None":
        """The sustained turns, if there were any, as the runs of a record of their own."""
        if not any(outcome.sustained_ms for outcome in self.outcomes.values()):
            return None
        outcomes = {name: Outcome(o.peer, o.status, fp8=o.fp8, ms=o.sustained_ms) for name, o in self.outcomes.items()}
        return replace(self, outcomes=outcomes, paper_tflops=None)

    @property
    def flops(self) -> float:
        workload = self.workload
        return workload.flops if self.visible_scores is None else self.visible_scores * workload.flops_per_score

    @property
    def unit(self) -> str:
        return "µs on the host" if self.workload.host else "GB/s" if self.workload.memory_bound else "TFLOP/s"

    @property
    def fastest_peer(self) -> str | None:
        times = {name: statistics.median(o.ms) for name, o in self.outcomes.items() if o.peer and o.ms}
        return min(times, key=times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed over the fastest peer's. It is taken within each run, and this is the median."""
        peers = [outcome.ms for outcome in self.outcomes.values() if outcome.peer and outcome.ms]
        return self._over_ours([min(times) for times in zip(*peers, strict=True)])

    def relative_time(self, name: str) -> float | None:
        return self._over_ours(self.outcomes[name].ms)

    def rate(self, name: str) -> float | None:
        """A contender's figure in this record's unit."""
        outcome = self.outcomes.get(name)
        if outcome is None or (ms := outcome.median_ms) is None:
            return None
        if self.workload.host:
            return ms * 1e3
        if self.workload.memory_bound:
            return self.workload.cache_bytes(outcome.fp8) / ms / 1e6
        return self.flops / ms / 1e9

    def _over_ours(self, times: list[float]) -> float | None:
        ours = self.outcomes[OURS].ms
        return statistics.median(a / b for a, b in zip(times, ours, strict=True)) if times and ours else None


@dataclass
class Run:
    environment: dict[str, Any]
    records: list[Record] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)
    read_gbps: float | None = None
    complete: bool = False

    def by_suite(self) -> dict[str, list[Record]]:
        suites: dict[str, list[Record]] = {}
        for record in self.records:
            suites.setdefault(record.suite, []).append(record)
        return suites

    def failures(self) -> list[str]:
        return [
            f"{name} on {record.workload}: {outcome.reason}"
            for record in self.records
            for name, outcome in record.outcomes.items()
            if not outcome.peer and outcome.status in (WRONG, FAILED)
        ]


def sustained_of(found: Sequence[Record]) -> list[Record]:
    return [sustained for record in found if (sustained := record.sustained)]


def to_document(run: Run) -> results.Document:
    """`name`, `unit`, the ratios and the rates are written for other programs, and worked out afresh on loading."""

    def written(record: Record) -> dict[str, Any]:
        outcomes = {
            name: _changed(outcome) | ({"rate": record.rate(name)} if outcome.ms else {})
            for name, outcome in record.outcomes.items()
        }
        derived = {"name": str(record.workload), "unit": record.unit, "ratio": record.ratio}
        if sustained := record.sustained:
            derived["sustained_ratio"] = sustained.ratio
            for name, outcome in sustained.outcomes.items():
                if outcome.ms:
                    outcomes[name]["sustained_rate"] = sustained.rate(name)
        return derived | _changed(record) | {"workload": _changed(record.workload), "outcomes": outcomes}

    header = {"kind": KIND, "version": VERSION, "environment": run.environment, "complete": run.complete}
    return header | {"absent": run.absent, "read_gbps": run.read_gbps, "records": list(map(written, run.records))}


def load(path: Path) -> Run:
    document = results.load(path, KIND, VERSION, _RUN)
    found = []
    for number, saved in enumerate(document["records"]):
        try:
            found.append(_read_record(saved))
        except ValueError as error:
            raise results.damaged(path, f"in .records[{number}], {error}") from error
    return _build(Run, document | {"records": found})


def _read_record(saved: dict[str, Any]) -> Record:
    counts = {name: tuple(saved["workload"].get(name, ())) for name in ("lengths", "query_lengths")}
    workload = _build(Workload, saved["workload"] | counts)
    # The order of a JSON object's keys means nothing, and other programs change it.
    outcomes = {name: _build(Outcome, saved["outcomes"][name]) for name in in_order(list(saved["outcomes"]))}
    if OURS not in outcomes:
        raise ValueError(f"there is no result for {OURS}")
    for name, outcome in outcomes.items():
        if outcome.reason is not None and outcome.status == OK:
            raise ValueError(f"{name!r} has a reason for failing, but no status that says how")
    for times in ([o.ms for o in outcomes.values()], [o.sustained_ms for o in outcomes.values()]):
        if len(set(map(len, times)) - {0}) > 1:
            raise ValueError("the contenders have different numbers of times")
    if any(outcome.sustained_ms and not outcome.ms for outcome in outcomes.values()):
        raise ValueError("a contender has sustained_ms, but no ms")
    if workload.pattern and not saved.get("visible_scores") and any(outcome.ms for outcome in outcomes.values()):
        raise ValueError("a pattern was timed, but visible_scores does not count its scores")
    return _build(Record, saved | {"suite": _suite_named(saved["suite"]), "workload": workload, "outcomes": outcomes})


def _suite_named(typed: str) -> str:
    """Two spellings of a name would split its suite, and with that the suite's summary."""
    name = unicodedata.normalize("NFKC", typed).strip()
    known = name.lower().rstrip(".")
    return known if known in SUITES else name


def _changed(instance: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(instance)}
    return {name: getattr(instance, name) for name, default in defaults.items() if getattr(instance, name) != default}


def _build(kind: Any, saved: dict[str, Any]) -> Any:
    """A dataclass from the keys that it knows."""
    return kind(**{known.name: saved[known.name] for known in fields(kind) if known.name in saved})
