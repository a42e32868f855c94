"""The query for the names of a table's categories, of which the server knows only hashes."""

from typing import ClassVar

from fedunlearn.core.config.fields import Natural, define_record
from fedunlearn.messages.base import Query, Reply

WORD_COUNT, WORD_BYTES = 4, 32  # of one name. A masked scalar holds a word times any client count.


@define_record
class CategoryNamesQuery(Query):
    """Ask for the name of each of `categories`, which are pairs of a column and a code."""

    kind: ClassVar[str] = "query.categories"
    categories: list[tuple[str, Natural]]


@define_record
class CategoryName:
    """A name as integers, times the number of clients that gave it, so that replies add up."""

    client_count: Natural
    words: list[Natural]

    @classmethod
    def from_text(cls, text: str) -> CategoryName:
        """Encode `text`, which is empty for an unknown name, and truncated if it is too long."""
        data = text.encode()
        chunks = (data[index * WORD_BYTES :][:WORD_BYTES] for index in range(WORD_COUNT))
        words = [int.from_bytes(chunk, "little") for chunk in chunks]
        return cls(client_count=int(bool(text)), words=words)

    def decode_text(self) -> str:
        """Return the name, or "" if no client gave one."""
        words = (word // max(self.client_count, 1) % 256**WORD_BYTES for word in self.words)
        data = b"".join(word.to_bytes(WORD_BYTES, "little") for word in words)
        return data.rstrip(b"\0").decode(errors="ignore")


@define_record
class CategoryNames(Reply):
    """The name of each of the query's categories."""

    names: list[CategoryName]
