"""The remarks that a command collects for its result, its report and its ledger entry."""


class Notes(list[str]):
    """A list of remarks, in the order of their first occurrence."""

    def add(self, text: str) -> None:
        """Append `text`, unless the list contains it already."""
        if text not in self:
            self.append(text)
