"""Turns the keywords of Agent into the texts that the library parses."""

import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

from ._errors import InvalidError
from ._records import OptionInfo


def _as_text(option: OptionInfo, value: Any) -> bytes:
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsencode(value)
    if value is False or value == math.inf:
        return b"off"
    if value is True:
        return b"on"
    if option.type == "duration" and isinstance(value, numbers.Real):
        seconds = float(value)
        if not 0 <= seconds < 1e10:
            raise InvalidError(f"{option.name} is {value!r}, which is no time in seconds")
        # Rounding to zero would turn the shortest of times into "off".
        return b"%dns" % max(round(seconds * 1e9), seconds > 0)
    if isinstance(value, numbers.Integral):
        return b"%d" % int(value)
    if option.type == "text" and isinstance(value, (Sequence, set, frozenset)):
        if not value:
            raise InvalidError(f"{option.name} is empty: pass None for the default")
        return b",".join(_as_text(option, item) for item in value)
    raise TypeError(f"{option.name} takes a {option.type}, not {value!r}")


def sort_arguments(
    known: list[OptionInfo], positional: tuple[Any, ...], keywords: dict[str, Any] | None
) -> tuple[Any, list[tuple[bytes, bytes]]]:
    """Gives the agent's name, and a name and a text for each option that is set."""
    given = dict(keywords or {})
    if len(positional) + ("name" in given) > 1:
        raise TypeError("Agent() takes one name, and options as keywords")
    name = positional[0] if positional else given.pop("name", None)

    options = {option.name: option for option in known}
    texts = []
    for keyword, value in given.items():
        if keyword not in options:
            raise TypeError(f"Agent() has no option {keyword!r}: farcopy.options() lists them")
        if value is None:
            continue
        text = _as_text(options[keyword], value)
        if b"\0" in text:
            raise InvalidError(f"{keyword} holds a zero character")
        texts.append((keyword.encode(), text))
    return name, texts
