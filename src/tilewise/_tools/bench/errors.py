"""Errors that are shown as one line, not as a traceback."""


class UserError(Exception):
    """A fault in what was asked for. The message names it and the fix."""


def one_line(error: BaseException, limit: int = 200) -> str:
    """Someone else's exception, short enough for a table."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":")
    return text if len(text) <= limit else text[: limit - 1] + "…"
