"""The examples in the README and the reference pages run, and no page links to a file that is not there."""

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


def test_links_lead_somewhere():
    links = [
        (page, target)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [f"{page.name}: {target}" for page, target in links if not (page.parent / target).exists()] == []
