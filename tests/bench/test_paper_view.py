from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import pytest

from feedrate.bench.result import PaperRun
from feedrate.bench.views import paper
from feedrate.cli.saved import open_saved
from support import timing


def test_the_papers_mean_of_rates_flatters_bursts():
    arrivals = tuple(accumulate([0, *[0.1, 0.001] * 50]))
    bursts = timing(arrivals=arrivals, batch_sizes=(64,) * 101, setup_seconds=-0.0505)
    assert paper.mean_of_rates(bursts) == pytest.approx(32_320)
    assert paper.true_speed(bursts) == pytest.approx(1267, abs=1)


def test_early_speed_is_taken_at_the_settings_of_the_whole_epoch():
    saved = open_saved(Path(__file__).parents[1] / "formats/bench-1.json")
    size, cells = saved.workload.batch_size, []
    for loader, speed in (("a", 100), ("b", 200), ("c", 300)):
        cells += [
            PaperRun(loader, "grid", "local", 0, size, 1, "nothing", timing(speed)),
            PaperRun(loader, "grid", "local", 2, size, 1, "nothing", timing(1e4 / speed)),
            PaperRun(loader, "grid", "local", None, size, 1, "nothing", timing(1e4 / speed)),
            PaperRun(
                loader, "alone", "local", 0, size, 1, "nothing", timing(total_seconds=400 - speed)
            ),
        ]
    record = replace(saved, cells=tuple(cells))
    assert paper.correlation(record, paper.mean_of_rates, "alone") == pytest.approx(-1)
    assert paper.correlation(record, paper.mean_of_rates, "model") is None
