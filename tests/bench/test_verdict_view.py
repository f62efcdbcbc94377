from dataclasses import replace
from pathlib import Path

import pytest
from rich.console import Console

from feedrate.bench import views  # noqa: F401  # Registers how a result prints.
from feedrate.bench.ranking import Rules, rank
from feedrate.bench.result import Benchmark, Conversion, LoaderResult
from feedrate.bench.verdict import recommend
from feedrate.report.json_format import from_json, to_json
from support import result

SAVED = from_json((Path(__file__).parents[1] / "formats/bench-1.json").read_text(), Benchmark)


@pytest.fixture
def benchmark():
    rules = Rules(50_000, repeated_looks=True, baseline="yours")
    results = [
        result("feedrate", [3000, 3050, 2990], snippet="loader = feedrate.DataLoader(dataset)"),
        result("feedrate-packed", [2500, 3300, 3100], conversion=Conversion(0.509, 41_800_000)),
        result("yours", [700, 710, 695]),
        *(LoaderResult(f"peer{n}", "unavailable", reason="it is not installed") for n in range(12)),
    ]
    name, why = recommend(results, rules)
    return replace(
        SAVED,
        workload=replace(SAVED.workload, epoch_samples=50_000),
        results=tuple(rank(results, rules)),
        recommended=name,
        recommendation=why,
        baseline="yours",
        notices=(),
        cells=(),
    )


@pytest.mark.parametrize(("width", "has_cpu"), [(80, False), (140, True)])
def test_the_verdict_fits_a_screen(benchmark, width, has_cpu):
    console = Console(width=width)
    with console.capture() as printed:
        console.print(benchmark)
    lines = printed.get().splitlines()
    assert len(lines) <= 24
    assert ("CPU a" in printed.get()) == has_cpu
    (row,) = [line for line in lines if line.startswith("?1  feedrate ")]
    assert row.split()[:6] == ["?1", "feedrate", "16.9", "s", "4.26x", "(4.21-4.34)"]
    assert lines[-1] == "loader = feedrate.DataLoader(dataset)"


def test_a_result_comes_back_from_its_file_as_it_was(benchmark):
    assert from_json(to_json(benchmark), Benchmark) == benchmark
