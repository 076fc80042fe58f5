"""docs/ladder.md quotes the rungs as they are, and its figures are those of the result file."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

from tests.profile.made_up import ladder_result
from tilewise import ladder
from tilewise._tools.bench import results
from tilewise.ladder._catalog import CATALOG

ROOT = Path(__file__).parents[2]
DOC = ROOT / "docs" / "ladder.md"
update = runpy.run_path(str(ROOT / "scripts" / "update_ladder_doc.py"))["main"]


def source_lines(name):
    return Path(ladder.__file__).with_name(f"{CATALOG[name].module}.py").read_text().splitlines()


def test_the_diffs_are_lines_of_the_rungs():
    diffs = re.findall(r"<!-- diff: (\w+) (\w+) -->\n```diff\n(.*?)```", DOC.read_text(), re.DOTALL)
    assert len(diffs) == DOC.read_text().count("```diff") > 0
    for before, after, diff in diffs:
        for line in diff.splitlines():
            has, lacks = (after, before) if line[0] == "+" else (before, after)
            assert line[1:] in source_lines(has)
            assert line[1:] not in source_lines(lacks)


def test_the_script_fills_every_region_and_notices_a_stale_page(tmp_path):
    doc, result = Path(shutil.copy(DOC, tmp_path)), tmp_path / "results" / "ladder.json"
    results.save(result, ladder_result())
    arguments = ["--doc", str(doc), "--result", str(result)]
    assert update([*arguments, "--check"]) == 1
    assert update(arguments) == 0
    assert update([*arguments, "--check"]) == 0
    text = doc.read_text()
    assert "-->\n<!-- end -->" not in text
    assert "| 8192 × 16 | `queries_outer` | 6.25 | 2.00× | 2048 |" in text
    pictures = re.findall(r"!\[.*\]\((.*)\)", text)
    assert len(pictures) == 2
    assert all((tmp_path / picture).read_bytes().startswith(b"\x89PNG") for picture in pictures)


@pytest.mark.skipif(not (ROOT / "docs" / "results" / "ladder.json").exists(), reason="no result is committed")
def test_the_page_matches_the_committed_result():
    assert update(["--check"]) == 0
