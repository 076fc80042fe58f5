"""The examples of docs/pytorch.md that need no ranks run."""

import re
from pathlib import Path


def test_examples_run():
    scope, page = {}, Path(__file__).parents[2] / "docs" / "pytorch.md"
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, scope)
        assert scope["out"].isfinite().all()
    assert "out" in scope
