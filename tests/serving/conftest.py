from tests.support.backends import backend  # noqa: F401
