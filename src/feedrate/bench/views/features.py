"""What each loader did when it was tried, and what it takes to use it."""

from feedrate.bench.result import Benchmark, LoaderResult, Scenario
from feedrate.report.text import TextTable
from feedrate.units import format_bytes, format_seconds

_TRIED: dict[Scenario, str] = {"remote": "S3", "filtered": "filter", "ranks": "ranks"}


def sections(benchmark: Benchmark) -> list[tuple[str, TextTable]]:
    if not (tried := [result for result in benchmark.results if result.features]):
        return []
    tried.sort(key=lambda result: result.loader)
    return [
        ("What each did when it was tried.", _features(benchmark, tried)),
        ("What each added to the packages that were installed already.", _ease(tried)),
    ]


def _features(benchmark: Benchmark, tried: list[LoaderResult]) -> TextTable:
    scenarios = [name for name in _TRIED if any(r.scenario == name for r in benchmark.results)]
    header = ["loader", *(_TRIED[name] for name in scenarios), "boxes", "resume", "a bad file"]
    rows = [
        [result.loader]
        + [_verdict(benchmark.result(result.loader, name)) for name in scenarios]
        + [found.boxes, found.resume, found.bad_file]
        for result in tried
        if (found := result.features)
    ]
    return TextTable(header, rows, left=range(len(header)))


def _verdict(result: LoaderResult | None) -> str:
    return {"ok": "yes", "unsupported": "no"}.get(result.status, result.status) if result else "-"


def _ease(tried: list[LoaderResult]) -> TextTable:
    rows = []
    for result in tried:
        cost, lines = result.installation, map(str.strip, result.code.splitlines())
        rows.append(
            [
                result.loader,
                format_seconds(cost.seconds) if cost else "-",
                format_bytes(cost.size_bytes) if cost else "-",
                str(sum(bool(line) and not line.startswith("#") for line in lines)),
                " ".join(result.system_packages) or "none",
            ]
        )
    header = ["loader", "install", "size", "lines of\nadapter", "system packages"]
    return TextTable(header, rows, left=(0, 4))
