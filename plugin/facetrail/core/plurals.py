"""Counts in messages, with the noun in the singular or plural."""


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 frame" or "2 frames". `noun` is singular, and must have a regular plural."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
