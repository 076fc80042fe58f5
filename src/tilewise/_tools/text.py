"""Keeps names from files and flags as text, in a terminal and in Markdown."""

import html
import re

# Control characters, what reorders or breaks a line, and what cannot be encoded or stand in XML.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word is no emphasis, and a sign is a bullet only at the start and before a space.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+](?= )")


def printable(text: str) -> str:
    """One line, in which a control character shows as Python would write it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_markdown(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)
