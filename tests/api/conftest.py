from tests.support.backends import backend  # noqa: F401
from tests.support.older_cards import card  # noqa: F401
