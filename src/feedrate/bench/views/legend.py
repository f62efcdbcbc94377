"""Explains the marks before shared ranks."""

from feedrate.bench.result import LoaderResult

_MARKS = {"=": "; = marks a tie", "?": "; ? marks an undecided order"}


def rank_legend(ranked: list[LoaderResult]) -> str:
    """Return the end of a table's caption, with only the marks that the table has."""
    used = {result.place(ranked)[0] for result in ranked}
    return "".join(words for mark, words in _MARKS.items() if mark in used)
