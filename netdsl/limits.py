"""The limits past which a program is refused with E_LIMIT. docs/language.md lists them."""

FILE_BYTES = 8 * 2**20
BRACKET_DEPTH = 100
INDENT_DEPTH = 50
BLOCK_DEPTH = 50
IMPORT_DEPTH = 30
STEPS = 1_500_000
#: Steps that a program earns, so that a large network is bound by LAYERS and FILE_BYTES instead.
STEPS_PER_LAYER = 32
STEPS_PER_CHARACTER = 3
LAYERS = 200_000
INTEGER_BITS = 128
ITEMS = 1_000_000
RANK = 16
SIZE = 2**31 - 1
WEIGHT_ELEMENTS = 2**59
DIMENSION_TEXT = 4_000
ERRORS = 100
#: The sets of optional inputs that a program tells apart.
VARIANTS = 32


class LimitExceeded(Exception):
    """Ends the whole check. The message names the limit."""
