"""Progress on standard error: one changing line in a terminal, and a line an event elsewhere."""

from rich.console import Console
from rich.live import Live

from feedrate.report.text import plain
from feedrate.units import format_seconds


class Progress:
    def __init__(self, *, enabled: bool = True) -> None:
        self._console = Console(stderr=True, quiet=not enabled, force_jupyter=False, soft_wrap=True)
        # No thread redraws the line, since that would take time from what is being measured.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._last = ""

    def __enter__(self) -> "Progress":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, what: str, seconds_left: float | None = None) -> None:
        line = plain(what)
        if seconds_left:
            minutes, seconds = divmod(max(round(seconds_left), 1), 60)
            left = f"{minutes}:{seconds:02}" if minutes < 120 else format_seconds(seconds_left)
            line.append(f"  (about {left} left)", style="dim")
        if self._console.is_interactive:
            self._live.update(line, refresh=True)
        elif what != self._last:
            self._console.print(line)
        self._last = what
