"""Makes users' text safe to print."""

import re

# C0 and C1 controls, bidirectional overrides, and lone surrogates.
_CONTROL_CHARACTERS = re.compile(
    r"[\0-\x08\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Escapes control characters other than tab and line feed, and undecodable bytes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
