"""A diagnosis, in words and tables."""

from collections.abc import Iterator
from functools import partial

from rich.console import Group, RenderableType

from feedrate.diagnosis.result import Advice, Cost, Diagnosis, Watched
from feedrate.report.text import TextTable, notice_lines, plain
from feedrate.report.views import ResultView, register, render
from feedrate.units import format_count, format_rate, format_seconds

_WORTH_NAMING = 0.03  # Of a sample's cost.


def show_diagnosis(found: Diagnosis) -> RenderableType:
    parts: list[RenderableType] = [plain(verdict(found), "bold")]
    if found.bottleneck != "none":
        parts += [stage_sheet(found)] if found.stages else []
        parts += [plain(f"  {line}") for line in costly_lines(found)]
        parts += map(plain, facts(found))
    parts += [plain(str(found.traffic))] if found.traffic else []
    parts += notice_lines(found.notices)
    for each in found.advice:
        parts += [plain(advice_line(each))] + [plain(f"  {each.change}", "bold")] * (
            each.basis != "bound"
        )
    return Group(*parts)


def show_watched(watched: Watched) -> RenderableType:
    parts: list[RenderableType] = []
    if line := program_line(watched):
        parts += ["", plain(f"feedrate: {line}", "bold")]
    for found in watched.diagnoses:
        parts += ["", plain(title(found, watched), "cyan"), show_diagnosis(found)]
    return Group(*parts, *[""] * bool(watched.notices), *notice_lines(watched.notices))


def program_line(watched: Watched) -> str:
    if not (watched.diagnoses and watched.seconds and watched.waited_seconds is not None):
        return ""
    share = watched.waited_seconds / watched.seconds
    waited, whole = map(format_seconds, (watched.waited_seconds, watched.seconds))
    line = (
        f"The program waited for data {share:.0%} of the time: {waited} of the {whole} from its "
        "first batch to its last."
    )
    several = len({each.loader for each in watched.diagnoses}) > 1
    return line + " Each figure below is for one loader's loop." * several


def title(found: Diagnosis, watched: Watched) -> str:
    several = any(each.rank for each in watched.diagnoses)
    waited = f", waited for {format_seconds(found.waited_seconds or 0)} in all"
    return found.loader + f", rank {found.rank}" * several + waited * bool(found.waited_seconds)


def verdict(found: Diagnosis) -> str:
    cause = "Most goes to " + {
        "startup": "starting each epoch.",
        "first-batch": "each epoch's first batch.",
        "read": "reading.",
        "decode": "decoding.",
        "resample": "resampling.",
        "features": "computing features.",
        "transform": "transforms.",
        "tokenize": "tokenising.",
        "collate": "collating.",
        "transfer": "moving batches.",
    }.get(found.bottleneck, "other work.")
    if not found.batches_per_second:
        return "The loader has given no batch yet."
    if found.wait_share is None:
        speed = format_rate(found.batches_per_second * found.batch_size)
        return f"With no step, the loader gives {speed} samples/s{_evidence(found)}. {cause}"
    loop = "evaluation" if found.is_evaluation else "training"
    waits = f"waits for data {found.wait_share:.0%} of the time{_evidence(found)}."
    if found.bottleneck == "none":
        return f"The loader is fine: {loop} {waits}"
    ceiling = f" With a perfect loader it would run {_times(found.ceiling or 1)} as fast."
    return f"{loop.capitalize()} {waits} {cause}{ceiling}"


def _evidence(found: Diagnosis) -> str:
    if len(shares := found.wait_shares) > 1:
        return f" ({min(shares):.0%} to {max(shares):.0%} in {len(shares)} trials)"
    return f" (over {format_count(found.batches, 'batch')})" * bool(found.batches)


def stage_sheet(found: Diagnosis) -> TextTable:
    whole = _whole(found)
    rows = [
        [
            stage.stage,
            *(_time(seconds, whole) for seconds in (stage.cpu_seconds, stage.wait_seconds)),
            f"{stage.seconds / whole:.0%}",
            ", ".join(
                f"{part.name} {format_seconds(part.seconds)}"
                for part in found.parts
                if part.stage == stage.stage and _matters(part, found)
            ),
        ]
        for stage in found.stages
        if stage.seconds >= whole / 200
    ]
    return TextTable(["a sample", "CPU", "waiting", "share", ""], rows, left=(0, 4))


def costly_lines(found: Diagnosis) -> list[str]:
    lines = [line for line in found.lines if _matters(line, found)][:3]
    return [f"{line.seconds / _whole(found):4.0%}  {line.name}" for line in lines]


def facts(found: Diagnosis) -> Iterator[str]:
    if found.slowest:
        named = (f"{each.name}, {format_seconds(each.seconds)}" for each in found.slowest[:3])
        yield f"Slowest: {'; '.join(named)}."
    if line := found.contents and found.contents.describe(
        found.batches_per_second * found.batch_size
    ):
        yield line
    if found.bottleneck == "first-batch":
        yield (
            f"The first batch of each epoch takes {format_seconds(found.first_batch_seconds)}. "
            "Smaller batches or cheaper samples shorten that, and more workers do not."
        )
    if found.workers or found.bottleneck == "startup":
        cpu = f", and {format_seconds(found.startup_cpu_seconds)} of CPU in each worker"
        start = format_seconds(found.startup_seconds)
        yield f"An epoch takes {start} to start{cpu * bool(found.startup_cpu_seconds)}."
    if caching := found.caching:
        cold, warm = map(format_seconds, (caching.cold_seconds, caching.warm_seconds))
        yield f"A sample takes {cold} from the disk, and {warm} from the page cache."
    has = f"{format_count(found.workers, 'worker')} and {format_count(found.machine.cpus, 'CPU')}"
    if found.cores_needed is not None:
        yield f"To keep up, loading needs {max(found.cores_needed, 0.1):.1f} CPUs. It has {has}."
    if remote := found.remote:
        link = f" and {remote.bytes_per_second * 8 / 1e9:.3g} Gbit/s" * bool(
            remote.bytes_per_second
        )
        yield (
            f'With worker_method="ray", {format_count(remote.cpus, "remote CPU")}{link} would '
            "keep the step fed (predicted)."
        )


def advice_line(advice: Advice) -> str:
    if advice.basis == "bound":
        return f"At most {_times(advice.gain)} as fast, by making {advice.change} cheaper."
    basis = advice.basis + f" in {format_count(advice.rounds, 'round')}" * bool(advice.rounds)
    if advice.interval:
        low, high = (_times(each).removesuffix("x") for each in advice.interval)
        basis = f"{low} to {high}, {basis}"
    return f"{_times(advice.gain)} as fast ({basis}){advice.caveat and '. '}{advice.caveat}:"


def _whole(found: Diagnosis) -> float:
    return sum(stage.seconds for stage in found.stages) or 1


def _matters(cost: Cost, found: Diagnosis) -> bool:
    return cost.seconds >= _WORTH_NAMING * _whole(found)


def _time(seconds: float, whole: float) -> str:
    return format_seconds(seconds) if seconds >= whole / 500 else "-"


def _times(gain: float) -> str:
    return f"{gain:.{2 if gain < 2 else 1 if gain < 100 else 0}f}x"


def _html(template: str, record: object) -> str:
    from feedrate.diagnosis import charts  # Matplotlib is slow to import.

    return render(f"diagnosis/{template}", record=record, view=globals(), charts=charts)


register(
    Diagnosis, ResultView(show_diagnosis, partial(_html, "view.html"), lambda _: "Loader diagnosis")
)
register(
    Watched, ResultView(show_watched, partial(_html, "run_view.html"), lambda _: "Loaders of a run")
)
