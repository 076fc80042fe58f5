"""A saved result gives the same tables however it was saved again, or one line that names its fault."""

import copy
import io
import json
import os
import random
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.cli.commands import BENCH_SAMPLE, LADDER_SAMPLE, assert_one_line
from tilewise._tools import text
from tilewise._tools.bench import plots, records
from tilewise._tools.bench.errors import UserError
from tilewise._tools.profile import climb

PUBLISHED = Path(__file__).parents[2] / "docs" / "results"
COMMANDS = {"bench --show": BENCH_SAMPLE, "ladder --load": LADDER_SAMPLE}
HOSTILE = "_a $b_c_d$ <b>|\x1b[31m\x00\n# \ud800"
every_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.mark.parametrize("path", [LADDER_SAMPLE, PUBLISHED / "ladder.json"], ids=lambda path: path.name)
def test_a_ladder_of_version_1_opens_whole(tilewise, path):
    status, out, _ = tilewise(f"ladder --load {path} --markdown --out again.json")
    assert (status, Path("again.json").read_text()) == (0, path.read_text())
    assert "| keys_outer | short_scoreboard 51% | registers |" in out


@every_command
@pytest.mark.parametrize(
    "save",
    [
        lambda saved: json.dumps(json.loads(saved), sort_keys=True, indent=2).encode(),
        lambda saved: json.dumps(json.loads(saved, object_pairs_hook=lambda pairs: dict(pairs[::-1]))).encode(),
        lambda saved: json.dumps(
            json.loads(saved, parse_int=float) | {"environment": json.loads(saved)["environment"]}
        ).encode(),
        lambda saved: saved.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["sorted keys", "reversed keys", "12.0 for 12", "PowerShell"],
)
def test_another_spelling_gives_the_same_tables(tilewise, command, save):
    Path("run.json").write_bytes(save(COMMANDS[command].read_text()))
    assert tilewise(f"{command} run.json") == (0, *tilewise(f"{command} {COMMANDS[command]}")[1:])


@every_command
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"batch":1', '"batch":"1"', "workload.batch is '1', not a whole number"),
        ('"batch":1', '"batch":true', "workload.batch is True"),
        ('"batch":1', '"batch":1000000000', "from 1 to 16777216"),
        ('"batch":1', '"batch":' + "9" * 400, "workload.batch is 999"),
        ('"batch":1', '"batch":1,"casual":false', "unknown key 'casual'"),
        ('"ms":', '"MS":', "unknown key 'MS'"),
        ('"error":', '"error":NaN,"was":', "error is nan"),
        ('"version":1', '"version":1,"note":' + "[" * 500 + "]" * 500, "nested more than 16 deep"),
        ('"version":1', '"version":1,"note":' + "[" * 200_000, "run.json is damaged"),
        ('"version":1', f'"version":1,"note":{[0] * 10_001}', "over 10000 items"),
        ('"device":"', '"device":"' + "x" * 10_000, "over 10000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_a_field_that_is_wrong_or_past_a_limit_is_named(tilewise, command, old, new, words):
    Path("run.json").write_text(COMMANDS[command].read_text().replace(old, new, 1))
    assert_one_line(tilewise(f"{command} run.json"), words)


@pytest.mark.parametrize("command", [*COMMANDS, "plot"])
def test_a_huge_file_is_refused(tilewise, command):
    Path("run.json").touch()
    os.truncate("run.json", 4 << 30)
    assert_one_line(tilewise(f"{command} run.json"), "limit of 16 MiB")


def test_a_repeated_rung_is_refused(tmp_path):
    saved = json.loads(LADDER_SAMPLE.read_text())
    (tmp_path / "run.json").write_text(json.dumps(saved | {"rows": saved["rows"] * 2}))
    with pytest.raises(UserError, match="repeats textbook"):
        climb.load(tmp_path / "run.json")


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places(item)


@every_command
def test_any_value_in_any_place_gives_tables_or_one_line(tilewise, command):
    draw, statuses = random.Random(0), set()
    whole = json.loads(COMMANDS[command].read_text().replace('"CPU"', '"a GPU"'))
    for _ in range(60):
        saved = copy.deepcopy(whole)
        owner, key = draw.choice(list(places(saved)))
        owner[key] = draw.choice([None, True, 0, -1, 0.5, 1e308, 5e-324, 10**400, "", HOSTILE, [], [[]], {}, {"a": 1}])
        if draw.random() < 0.1:
            del owner[key]
        Path("run.json").write_text(json.dumps(saved))
        status, out, err = result = tilewise(f"{command} run.json --markdown")
        statuses.add(status)
        assert "\x1b" not in out + err
        if status:
            assert_one_line(result, "run.json")
    assert statuses == {0, 1}


def with_hostile_names(command):
    saved = COMMANDS[command].read_text()
    for name in ("CPU", "sdpa", "headline", "it has no FP8", "NVIDIA H100 80GB HBM3", "short_scoreboard", "production"):
        saved = saved.replace(json.dumps(name), json.dumps(HOSTILE))
    Path("run.json").write_text(saved)


@every_command
def test_names_stay_text_in_a_terminal_and_in_markdown(tilewise, command):
    with_hostile_names(command)
    for flag, shown in (
        ("", r"_a $b_c_d$ <b>|\x1b[31m\x00\n# \ud800"),
        ("--markdown", r"\_a \$b_c_d\$ &lt;b&gt;\|\\x1b\[31m\\x00\\n\# \\ud800"),
    ):
        status, out, _ = tilewise(f"{command} run.json {flag}")
        assert (status, out.startswith(shown)) == (0, True)
        assert out.count(shown) == out.count("b_c_d") > 2


def test_plain_names_need_no_escapes_in_markdown():
    assert [text.for_markdown(name) for name in ("keys_outer", "-", "1.0e-03", "- a")] == [
        "keys_outer",
        "-",
        "1.0e-03",
        r"\- a",
    ]


def test_names_stay_text_in_plots(tilewise):
    with_hostile_names("bench --show")
    saved = json.loads(Path("run.json").read_text())
    Path("run.json").write_text(json.dumps(saved | {"records": saved["records"][:1]}))
    status, out, _ = tilewise("plot run.json --format svg")
    assert (status, out) == (0, "plots/_a_b_c_d_b_31m_.svg\n")
    ElementTree.parse(out.strip())
    (legend,) = plots.draw(HOSTILE, records.load(Path("run.json"))).legends
    assert [entry.get_text() for entry in legend.get_texts()] == [
        "tilewise",
        "\u200b" + r"_a \$b_c_d\$ <b>|\x1b[31m\x00\n# \ud800",
    ]
    with_hostile_names("ladder --load")
    saved = json.loads(Path("run.json").read_text())
    del saved["ceilings"]
    Path("run.json").write_text(json.dumps(saved))
    assert tilewise("ladder --load run.json --plots plots")[0] == 0


@pytest.mark.parametrize(("count", "words"), [(601, "101 panels"), (2501, "5002 results")])
def test_a_figure_has_a_limit(tilewise, count, words):
    saved = json.loads(BENCH_SAMPLE.read_text())
    first = saved["records"][0] | {"suite": "custom"}
    many = [first | {"workload": first["workload"] | {"batch": batch}} for batch in range(1, count + 1)]
    Path("run.json").write_text(json.dumps(saved | {"records": many}))
    assert_one_line(tilewise("plot run.json"), words)


def test_a_terminal_without_unicode_gets_the_tables(tilewise, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
        assert tilewise(f"bench --show {BENCH_SAMPLE}")[0] == 0
    assert b"bf16 causal" in terminal.buffer.getvalue()
