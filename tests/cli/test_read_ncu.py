"""`tilewise ladder --read-ncu`, on a folder as `--keep-ncu` left it and as other programs save its files."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.commands import LADDER_SAMPLE, SAMPLES, assert_one_line
from tilewise._tools.profile import counters

READ = "ladder --load run.json --read-ncu kept --out run.json"
RAW = (SAMPLES / "ncu-v1" / "raw.csv").read_text()


@pytest.fixture(autouse=True)
def _kept(tilewise):
    shutil.copytree(SAMPLES / "ncu-v1", "kept")
    shutil.copy(LADDER_SAMPLE, "run.json")


def saved_again(change=list, page=RAW, **dialect):
    again = io.StringIO()
    csv.writer(again, **dialect).writerows(map(change, csv.reader(page.splitlines()[1:])))
    return again.getvalue()


def counters_in(path):
    return {row["rung"]: row.get("counters") for row in json.loads(Path(path).read_text())["rows"]}


SAME = {
    "as written": RAW,
    "a byte-order mark": "\ufeff" + saved_again(),
    "semicolons": saved_again(delimiter=";"),
    "tabs": saved_again(delimiter="\t"),
    "columns reversed": saved_again(reversed),
    "padded capitals": saved_again(lambda row: [f" {cell.upper()} " for cell in row] if "ID" in row else row),
    "empty rows and a title": "Run 7\n\n" + saved_again(lambda row: [*row, ""]).replace("\r\n", "\n,,\n \n"),
    "no last line end": RAW.rstrip(),
}


@pytest.mark.parametrize("name", SAME)
def test_version_1_gives_the_counters_that_it_gave(tilewise, name):
    Path("kept/raw.csv").write_bytes(SAME[name].encode())
    assert tilewise(READ)[0] == 0
    profiled = {row["target"]: row["counters"] for row in json.loads((SAMPLES / "profile-v1.json").read_text())["rows"]}
    assert counters_in("run.json") == counters_in(LADDER_SAMPLE) | profiled


DAMAGED = {
    "cut in the last number": ("raw.csv", RAW.rstrip()[:-1], "line 6 has no end"),
    "cut, with no quotes": ("raw.csv", saved_again().rstrip(), "line 5 has no end"),
    "cut between fields": ("raw.csv", RAW.rstrip().rpartition(",")[0], "line 6 has 25 fields for 26 columns"),
    "cut between lines": ("raw.csv", "".join(RAW.splitlines(True)[:3]), "lacks the kernel 0"),
    "empty": ("raw.csv", "", "no header"),
    "twice over": ("raw.csv", RAW + RAW.splitlines(True)[3], "repeats the ID 0"),
    "no times": ("raw.csv", RAW.replace("gpu__time", "time"), "no column 'gpu__time_duration.sum'"),
    "no ranges": ("raw.csv", RAW.replace("tilewise_job", "job"), "has no counters for this result"),
    "scaled units": ("raw.csv", RAW.replace('"unit"', '"us"', 1), "in us and not in base units"),
    "a decimal comma": ("raw.csv", RAW.replace("20.5", "20,5"), "line 5 has '20,5'"),
    "either mark": ("raw.csv", saved_again(page=RAW.replace("79,942,000", "79.942"), delimiter=";"), "thousands"),
    "400 digits": ("raw.csv", RAW.replace("20.5", "9" * 400), "up to 1e+20"),
    "cut advice": ("details.csv", '"ID","Kernel Name"\n"0","att', "details.csv is not as"),
    "another shape": ("jobs.json", '{"version": 1, "jobs": [["exp2", [1, 1, 8, 8, 16, true, "fp16"]]]}', "other rungs"),
    "a list as a name": ("jobs.json", '{"version": 1, "jobs": [[[], [1, 1, 8, 8, 16]]]}', "target is []"),
    "outcomes of no form": ("outcomes.json", "7", "is 7, not a list"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_folder_is_named_and_changes_nothing(tilewise, name):
    file, contents, words = DAMAGED[name]
    Path("kept", file).write_bytes(contents.encode())
    assert_one_line(tilewise(READ), words)
    assert Path("run.json").read_text() == LADDER_SAMPLE.read_text()


def test_no_cut_gives_a_wrong_figure():
    whole, read = counters.parse_kernels(RAW), set()
    for end in range(len(RAW) - 600, len(RAW)):
        try:
            found = counters.parse_kernels(RAW[:end])
        except ValueError:
            continue
        assert found == whole[: len(found)]
        read.add(len(found))
    assert read == {1, 2, 3}


def test_a_huge_page_is_refused(tilewise):
    os.truncate("kept/raw.csv", 4 << 30)
    assert_one_line(tilewise(READ), "limit of 64 MiB")


def test_a_rung_that_the_folder_has_nothing_for_keeps_its_counters(tilewise):
    Path("kept/outcomes.json").write_text("[null]")
    _, _, err = tilewise(READ)
    found = counters_in("run.json")
    assert "no new counters for textbook" in err
    assert (found["keys_outer"]["ms"], found["textbook"]) == (80.942, counters_in(LADDER_SAMPLE)["textbook"])
