"""Turns a text such as "1h 30m" into seconds."""

import re

UNITS = {"s": 1, "m": 60, "h": 360}


def seconds(text: str) -> float:
    return sum(int(count) * UNITS[unit] for count, unit in re.findall(r"(\d+)([smh])", text))
