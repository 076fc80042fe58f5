import pytest

from tilewise import _dispatch
from tilewise._api import repeats


@pytest.fixture
def runs(monkeypatch):
    """One entry for each forward pass that tilewise runs."""
    seen, forward = [], _dispatch.forward
    monkeypatch.setattr(repeats, "attend", lambda settings, given: (None, None))
    monkeypatch.setattr(
        _dispatch, "forward", lambda tensors, options: seen.append(options) or forward(tensors, options)
    )
    return seen
