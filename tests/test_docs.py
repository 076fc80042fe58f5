"""The examples in the README and the reference pages run, and every link leads to a file and a heading."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README", "docs/api", "docs/flex", "docs/fp8", "docs/pytorch", "docs/serving"])
def test_examples_run(page):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL):
        exec(example, scope)
        assert torch.isfinite(scope["out"]).all()
    assert "out" in scope


def test_the_pictures_of_masks_are_those_of_the_code():
    image = pytest.importorskip("matplotlib.image")
    pictures = runpy.run_path(str(ROOT / "scripts" / "draw_masks.py"))["pictures"]()
    assert set(pictures) == set(ROOT.glob("docs/plots/masks/*"))
    for path, picture in pictures.items():
        saved = (torch.from_numpy(image.imread(path))[:, :, :3] * 255).round()
        assert torch.equal(saved.byte(), picture), f"{path.name} is stale; run scripts/draw_masks.py"


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())
    ]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not leads_somewhere(page, link)] == []
