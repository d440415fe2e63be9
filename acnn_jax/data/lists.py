"""Reads the text files in which datasets list image and class names."""

from pathlib import Path

from ..errors import UsageError


def read_lines(path: Path) -> list[str]:
    """Returns the non-blank lines of `path`, without leading and trailing whitespace."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line for line in map(str.strip, text.splitlines()) if line]
