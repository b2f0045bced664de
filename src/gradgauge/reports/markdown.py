"""Text in Markdown."""

import re


def literal(text: str) -> str:
    """Text that Markdown shows as it is."""
    special = r"[\\`*\[\]<>|&$@#~!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))
