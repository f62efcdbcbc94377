"""Charts as inline SVG. Their text stays text, so that a browser draws, finds and escapes it."""

import io
import re
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from feedrate.report.text import printable
from feedrate.units import format_rate

Arguments = ParamSpec("Arguments")

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
RATE_TICKS = FuncFormatter(lambda value, _: format_rate(value))


def svg_chart(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        buffer = io.StringIO()
        # Glyphs that Matplotlib's font lacks do not matter, since the browser draws the text.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
            draw(*args, **kwargs).savefig(buffer, format="svg")
        svg = buffer.getvalue()
        return re.sub(r"<metadata>.*?</metadata>", "", svg[svg.index("<svg") :], flags=re.DOTALL)

    return render


def short_label(text: str) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= 28 else text[:27] + "…"
