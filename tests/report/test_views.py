"""The page in a real browser, and the terminal, with names that try to be more than text."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from feedrate.bench.result import Benchmark, LoaderResult
from feedrate.bench.views.benchmark import show_benchmark
from feedrate.checks.result import Checked
from feedrate.diagnosis.result import Diagnosis, Watched
from feedrate.measure.timing import DeviceUse
from feedrate.notices import Notice
from feedrate.report.json_format import from_json
from feedrate.report.text import as_plain_text
from feedrate.report.views import page as page_of
from feedrate.tuning.result import Tuning

FORMATS = Path(__file__).parents[1] / "formats"
HOSTILE = "</text><img src=x onerror=alert(1)>"
ODD = r"$\bad{$ [red]é猫"


@pytest.fixture
def benchmark():
    saved = from_json((FORMATS / "bench-1.json").read_text(), Benchmark)
    first, second = saved.ranked()
    return replace(
        saved,
        workload=replace(saved.workload, name=HOSTILE, classes=(HOSTILE, "\x1b[2J", "caf\udce9")),
        results=(
            replace(first, loader=HOSTILE[:26], rank=1, code=f"# {HOSTILE}"),
            replace(second, loader=ODD, rank=1),
            LoaderResult("broken", "failed", reason=f"cannot read {HOSTILE}\x1b[2J"),
        ),
        recommended=HOSTILE[:26],
        notices=(Notice("catalog", f"Passed over [bold]{HOSTILE}."),),
    )


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    chromium = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def visit(html, width=1000):
            path = tmp_path_factory.mktemp("page") / "page.html"
            path.write_text(html, encoding="utf-8")
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
            events = []
            page.on("request", lambda request: events.append(request.url))
            for kind in ("dialog", "console", "pageerror"):
                page.on(kind, lambda event: events.append(event))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            return page

        yield visit
        browser.close()


def test_the_page_stands_alone_and_draws_every_chart(visit, benchmark):
    page = visit(page_of(benchmark))
    for chart in ("ranking-local", "scaling", "tuning", "timelines"):
        box = page.locator(f"#{chart} svg").bounding_box()
        assert box["width"] > 300
        assert box["height"] > 80
        assert page.locator(f"#{chart} svg path").count() > 5
        assert ODD in page.locator(f"#{chart}").text_content()
    assert page.get_by_role("table", name="Ranking").get_by_role("cell", name="?1").count() == 2


def test_names_stay_text_in_the_page(visit, benchmark):
    page = visit(page_of(benchmark))
    assert page.locator("img, script").count() == 0
    assert HOSTILE in page.title()
    for place in ("h1", ".notices", "#unranked", "#code", "#classes"):
        assert HOSTILE in page.locator(place).text_content()
    assert r"caf\udce9" in page.locator("#classes").text_content()


def test_the_page_fits_a_phone(visit, benchmark):
    page = visit(page_of(benchmark), width=390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_page_with_nothing_ranked_says_why(visit, benchmark):
    page = visit(page_of(replace(benchmark, results=benchmark.results[2:])))
    assert page.locator("svg").count() == 0
    assert "broken (failed)" in page.locator("#unranked").text_content()


def test_a_tuning_has_a_page_and_a_notebook_view(visit):
    tuning = from_json((FORMATS / "tuning-1.json").read_text(), Tuning)
    page = visit(page_of(tuning))
    assert page.locator("#tuning svg").text_content().count("✓") == 1
    assert "half the cores" in tuning._repr_html_()


def test_an_automatic_tuning_shows_its_probe_and_its_offer(visit):
    tuning = from_json((FORMATS / "auto-tuning-1.json").read_text(), Tuning)
    page = visit(page_of(tuning))
    assert "121 ms of waiting" in page.locator(".quiet").first.text_content()
    assert "--allow persistent_workers" in page.locator(".offer").text_content()
    assert page.get_by_role("table", name="Trials").get_by_role("row").count() == 1 + 6


def test_a_diagnosis_and_a_run_have_pages_whose_names_stay_text(visit):
    found = from_json((FORMATS / "diagnosis-1.json").read_text(), Diagnosis)
    parts = (replace(found.parts[0], name=HOSTILE),)
    found = replace(found, loader=HOSTILE, parts=parts)
    watched = from_json((FORMATS / "run-1.json").read_text(), Watched)
    for record, charts in ((found, 1), (replace(watched, diagnoses=(found, found)), 2)):
        page = visit(page_of(record), width=390)
        assert page.locator("figure svg").count() == charts
        assert HOSTILE in page.locator("table").first.text_content()
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_check_has_a_page(visit):
    checked = from_json((FORMATS / "check-1.json").read_text(), Checked)
    checked = replace(checked, findings=(replace(checked.findings[0], message=HOSTILE),))
    assert HOSTILE in visit(page_of(checked)).locator("body").text_content()


def test_names_stay_text_in_the_terminal(benchmark):
    text = as_plain_text(show_benchmark(benchmark))
    assert "\x1b" not in text
    assert r"\x1b[2J" in text
    assert "[red]" in text
    assert "[bold]" in text


def test_gpu_figures_are_shown_when_there_are_any(benchmark):
    assert "GPU busy" not in page_of(benchmark)
    first = benchmark.results[0]
    timing = replace(first.runs[0].timing, device=DeviceUse("H100", 0.5, 0.87, 10**9))
    on_gpu = replace(first, runs=(replace(first.runs[0], timing=timing),))
    assert "<td>87%</td>" in page_of(replace(benchmark, results=(on_gpu,)))
