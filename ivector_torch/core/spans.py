import math


def spans(count: int, size: int) -> list[slice]:
    """Cover range(count) with nearly equal slices of at most `size`."""
    pieces = math.ceil(count / size)
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step
