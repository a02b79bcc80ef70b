"""Keeping text in a CSV file from being run by a spreadsheet."""

import re

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")


def guarded(text: str) -> str:
    """Text that would be taken for a formula gets an apostrophe.

    >>> guarded("=1+1"), unguarded(guarded("=1+1")), guarded("M31")
    ("'=1+1", '=1+1', 'M31')
    """
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    """The text as it was before `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text
