"""Something that the reader of a result should know."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    code: str
    """A stable name for programs, such as "noisy"."""
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}".strip()
