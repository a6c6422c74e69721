"""Guesses the next tokens by looking for the end of the text earlier in the text."""

import math

#: The lengths of the matches that are looked for, each with the chance at first that its guess is right.
_CHANCES = {6: 0.8, 3: 0.5, 2: 0.25}
#: How far each hit or miss moves that chance.
_RATE = 0.15
#: Few lengths of a step, as the engine makes kernels for each.
_COUNTS = (15, 7, 3, 1)
#: The least chance at which one more token in a step pays. A batch has less idle arithmetic to spend.
_WORTHWHILE, _WORTHWHILE_IN_A_BATCH = 0.3, 0.6


class Guesser:
    """For one row. It scores its best guess at every token, so it also learns while none is tried."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.chances = dict(_CHANCES)
        #: Where the token after each run of tokens last stood.
        self.after: dict[tuple[int, ...], int] = {}
        #: The length of the longest match with the end of the text, and where it goes on.
        self.match: tuple[int, int] | None = None

    def extend(self, new: list[int]) -> None:
        tokens = self.tokens
        if self.match:
            length, place = self.match
            self.chances[length] += _RATE * ((tokens[place] == new[0]) - self.chances[length])
        for token in new:
            self.after.update({tuple(tokens[-length:]): len(tokens) for length in _CHANCES})
            tokens.append(token)
        places = ((length, self.after.get(tuple(tokens[-length:]))) for length in _CHANCES)
        self.match = next(((length, place) for length, place in places if place is not None), None)

    @property
    def chance(self) -> float:
        return self.chances[self.match[0]] if self.match else 0.0

    def guess(self, count: int) -> list[int]:
        """A match that runs into the end of the text goes round again."""
        assert self.match
        rest = self.tokens[self.match[1] : self.match[1] + count]
        return (rest * count)[:count]


def guesses_for(rows: list[Guesser], least: int, most: float) -> list[list[int]]:
    """As many for each row, and none unless all rows are likely to be right."""
    chance = math.prod(row.chance for row in rows)
    worthwhile = _WORTHWHILE if len(rows) == 1 else _WORTHWHILE_IN_A_BATCH
    count = next((count for count in _COUNTS if least <= count <= most and chance**count >= worthwhile), 0)
    return [row.guess(count) if count else [] for row in rows]
