"""Cuts texts into words and signs, or into characters."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

# Chinese and Japanese put no spaces between words, so each of their characters is a token.
_UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_ASCII = frozenset(map(chr, range(128)))
_TEXTS_AT_ONCE = 256


def split_tokens(texts: Sequence[str], unit: str, lowercase: bool) -> Iterator[Sequence[str]]:
    """Those of each text in turn."""
    if unit == "character":
        yield from (_plain(text, lowercase) for text in texts)
        return
    for first in range(0, len(texts), _TEXTS_AT_ONCE):
        lines = "\n".join([text.replace("\n", " ") for text in texts[first : first + _TEXTS_AT_ONCE]])
        yield from map(str.split, _spaced(_plain(lines, lowercase).replace("\u2019", "'")).split("\n"))


def _plain(text: str, lowercase: bool) -> str:
    return unicodedata.normalize("NFC", (text.lower() if lowercase else text).replace("\ufeff", ""))


def _spaced(text: str) -> str:
    """With spaces around each sign, and each apostrophe that is not inside a word."""
    others = () if text.isascii() else (sign for sign in set(text) - _ASCII if not sign.isalnum())
    for pattern in _patterns(frozenset(others)):
        text = " ".join(pattern.split(text))
    return text


@lru_cache(maxsize=64)
def _patterns(others: frozenset[str]) -> tuple[re.Pattern[str], ...]:
    """They list a text's own signs, which is several times as fast as asking what each character is."""
    # Combining marks and joiners belong to what they follow, or words of many scripts would fall apart.
    marks = {sign for sign in others if unicodedata.category(sign)[0] == "M" or sign in "\u200c\u200d"}
    signs = (
        sign for sign in _ASCII | others - marks if not (sign.isalnum() or sign.isspace() or sign in "_'")
    )
    following = f"[{''.join(marks)}]*" if marks else ""
    return (
        re.compile(f"([{re.escape(''.join(signs))}{_UNSPACED}]{following})"),
        re.compile(rf"('(?:(?<![^\s']')|(?![^\s'])){following})"),
    )
