"""Remove requested ids from the free text that a receipt quotes, such as tickets and notes."""

import re
from collections.abc import Iterable

PLACEHOLDER = "[id]"
WORD = re.compile(r"[^\W_]+")
MAX_WORDS_PER_ID = 8
MIN_PLAIN_ID_LENGTH = 5


class Redactor:
    """Replaces each of `ids` where it occurs as whole words.

    A short id of only digits or only letters is left alone. It matches counts and ordinary words
    by chance, and a placeholder in a known sentence would reveal it.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = {
            text
            for text in ids
            if len(text) >= MIN_PLAIN_ID_LENGTH or not (text.isdecimal() or text.isalpha())
        }
        self.results: dict[str, str] = {}  # the entries of a batch share most of their text

    def redact_text(self, text: object) -> str:
        """Return `text` with a placeholder for each id."""
        if (original := str(text)) not in self.results:
            self.results[original] = self._replace_ids(original)
        return self.results[original]

    def _replace_ids(self, text: str) -> str:
        words = [match.span() for match in WORD.finditer(text)] if self.ids else []
        found_ids = {
            text[start:stop]
            for index, (start, _) in enumerate(words)
            for _, stop in words[index : index + MAX_WORDS_PER_ID]
        } & self.ids
        for found_id in sorted(found_ids, key=lambda value: (-len(value), value)):
            text = re.sub(rf"(?<![^\W_]){re.escape(found_id)}(?![^\W_])", PLACEHOLDER, text)
        return text
