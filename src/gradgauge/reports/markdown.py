"""Text in Markdown."""

import re


def literal(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    special = r"[\\`*\[\]<>|&$@#~!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def with_code(text: str) -> str:
    """Like `literal`, but show what stands between backticks as code."""
    return re.sub(r"&#96;(.*?)&#96;", r"<code>\1</code>", literal(text))
