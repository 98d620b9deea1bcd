"""Sizes for launches. Called from the host, Triton's own versions take microseconds, which a small model feels."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
