import pytest

from tests.support import backends


@pytest.fixture(params=[entry for entry in backends.BACKENDS if not entry.values[0].dense_only])
def backend(request):
    """Functions never get the short kernel, so one Hopper backend is enough."""
    yield from backends.entered(request.param)
