"""A tuning, in words and tables."""

import statistics

from rich.console import Group, RenderableType

from feedrate.measure.costs import FINE_WAIT_SHARE
from feedrate.measure.frameworks import as_arguments
from feedrate.measure.stats import SMALLEST_DIFFERENCE
from feedrate.measure.timing import Trial, format_settings, typical_trials
from feedrate.report.text import TextTable, notice_lines, plain
from feedrate.report.views import ResultView, register, render
from feedrate.tuning.result import OWN_SETTINGS, Comparison, Offer, Tuning
from feedrate.units import format_bytes, format_count, format_rate, format_seconds

_MOST_ROWS = 20
_CHANGES = {
    "persistent_workers": "persistence decides whether workers see set_epoch, and alters shuffles",
    "in_order": "batches come as they are ready, in no repeatable order",
    "batch_size": "another batch size changes the optimisation",
    "num_workers": "each worker repeats all of an IterableDataset, unless it shards itself",
}


def show_tuning(tuning: Tuning) -> RenderableType:
    parts: list[RenderableType] = [plain(origin(tuning))]
    if tuning.profile:
        parts.append(plain(profile_line(tuning)))
    if tuning.trials:
        parts += ["", trial_sheet(tuning, _MOST_ROWS)]
    if tuning.comparisons:
        parts += ["", comparison_sheet(tuning)]
    parts += ["", *(plain(offer_line(offer)) for offer in tuning.offers)]
    parts += [*notice_lines(tuning.notices), *map(plain, findings(tuning))]
    return Group(*parts, plain(verdict(tuning), "bold"))


def origin(tuning: Tuning) -> str:
    trials = format_count(len(tuning.trials), "trial")
    strategy = "automatic" if tuning.strategy == "auto" else tuning.strategy
    what = f"{strategy} search: {trials} in {format_seconds(tuning.seconds)}"
    if tuning.remembered:
        return (
            f"Remembered from {tuning.measured_at} ({what}). fresh=True or --fresh measures again."
        )
    return what[0].upper() + what[1:] + "."


def profile_line(tuning: Tuning) -> str:
    if not (profile := tuning.profile):
        return ""
    cpu, wait = map(format_seconds, (profile.cpu_seconds, profile.wait_seconds))
    start = format_seconds(profile.launch_seconds + profile.start_seconds)
    is_crowded = profile.queued_seconds > profile.batch_seconds / 5
    queued = f"It also queues {format_seconds(profile.queued_seconds)} for a crowded CPU. "
    return (
        f"A batch of {format_bytes(profile.batch_bytes)} takes {cpu} of CPU and {wait} of waiting, "
        f"give or take {statistics.pstdev(profile.spread):.0%}. {queued * is_crowded}"
        f"A worker holds {format_bytes(profile.worker_bytes)} and starts in {start}."
    )


def offer_line(offer: Offer) -> str:
    low, high = offer.interval
    if offer.option == "batch_size":
        size = offer.settings["batch_size"]
        how = f"batch_sizes=[{size}] or --batch-sizes {size}"
    else:
        how = f'allow="{offer.option}" or --allow {offer.option}'
    return (
        f"{offer.gain:.2f}x as fast again ({low:.2f} to {high:.2f}): "
        f"{format_settings(offer.settings)}. Not chosen, since {_CHANGES[offer.option]}. "
        f"{how} permits it."
    )


def findings(tuning: Tuning) -> list[str]:
    contents = tuning.profile and tuning.profile.contents
    found = [contents.describe(tuning.samples_per_second)] if contents else []
    chosen = (trial for trial in tuning.trials if trial.settings == tuning.settings)
    if waits := [share for trial in chosen if (share := trial.wait_share) is not None]:
        spread = f" ({min(waits):.0%} to {max(waits):.0%} in {len(waits)} trials)"
        found.append(
            f"The step then waits for data {statistics.median(waits):.0%} of the time"
            f"{spread if len(waits) > 1 else ' in one trial'}."
        )
    own = next((each for each in tuning.comparisons if each.baseline == OWN_SETTINGS), None)
    if own and own.settings == tuning.settings:
        found.append(_why_unchanged(tuning, statistics.median(waits) if waits else None))
    elif own and own.tie:
        found.append(
            "Your own settings are as fast, but these need fewer workers."
            if own.justifies(tuning.settings)
            else "These trials show no gain over your own settings."
        )
    return list(filter(None, found))


def _why_unchanged(tuning: Tuning, wait_share: float | None) -> str:
    if wait_share is not None and wait_share < FINE_WAIT_SHARE:
        return "Your loader was already fine: the step hardly waits for it."
    if {"budget", "unconfirmed", "undecided"} & {notice.code for notice in tuning.notices}:
        return "None of the settings that there was time for proved better than your own."
    return "No other settings proved faster. `feedrate diagnose` shows where the time goes."


def verdict(tuning: Tuning) -> str:
    speed = tuning.samples_per_second
    again = " when timed again" if tuning.comparisons else ""
    again = " by prediction" if "predicted" in (each.code for each in tuning.notices) else again
    is_open = {"unconfirmed", "undecided"} & {each.code for each in tuning.notices}
    label = "Unchanged" if is_open else "Best"
    # None is spelt out, since it has to replace an argument that torch refuses without workers.
    arguments = as_arguments(tuning.kwargs or tuning.settings, tuning.framework)
    at = f", at {format_rate(speed)} samples/s{again}" if speed else ""
    return f"{label}{at}: {arguments or 'its defaults'}"


def trial_line(trial: Trial) -> str:
    speed = trial.samples_per_second
    outcome = f"{format_rate(speed)} samples/s" if speed else trial.reason
    return f"{'checking ' * (trial.stage == 'confirm')}{format_settings(trial.settings)}: {outcome}"


def trial_sheet(tuning: Tuning, most: int | None = None) -> TextTable:
    """A row for each setting, the fastest first."""
    typical = sorted(
        typical_trials(tuning.trials), key=lambda row: -(row[0].samples_per_second or 0)
    )
    trials = [trial for trial, _ in typical]
    busy = any(trial.wait_share is not None for trial in trials)
    wrong = any(trial.reason for trial in trials)
    names = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    rows = []
    for trial, count in typical[:most]:
        figures = ["-"] * (3 + busy)
        if timing := trial.timing:
            figures = [
                format_rate(trial.samples_per_second or 0),
                format_seconds(timing.first_batch_seconds),
                format_bytes(timing.peak_memory_bytes),
                *[f"{1 - (trial.wait_share or 0):.0%}"] * busy,
            ]
        values = ["-" if (value := trial.settings.get(n)) is None else str(value) for n in names]
        rows.append([*values, str(count), *figures, *[trial.reason] * wrong])
    header = [*names, "trials", "samples/s", "first batch", "memory"]
    header += [*["step busy"] * busy, *[""] * wrong]
    if len(trials) > len(rows):
        rows.append([f"{len(trials) - len(rows)} more", *[""] * (len(header) - 1)])
    return TextTable(header, rows, left=[len(header) - 1] * wrong)


def comparison_sheet(tuning: Tuning) -> TextTable:
    rows = [
        [
            each.baseline,
            format_settings(each.settings),
            format_rate(each.samples_per_second),
            _gain(each, tuning),
        ]
        for each in tuning.comparisons
    ]
    return TextTable(["against", "", "samples/s", "gain"], rows, left=(0, 1, 3))


def _gain(comparison: Comparison, tuning: Tuning) -> str:
    if comparison.settings == tuning.settings:
        return "the same settings"
    low, high = comparison.interval
    is_close = max(high, 1 / low) <= 1 + SMALLEST_DIFFERENCE
    word = f"{comparison.gain:.2f}x" if not comparison.tie else "tie" if is_close else "undecided"
    rounds = f", {format_count(comparison.rounds, 'round')}" * bool(comparison.rounds)
    return f"{word} ({low:.2f} to {high:.2f}{rounds})"


def _html(tuning: Tuning) -> str:
    from feedrate.tuning import charts  # Matplotlib is slow to import.

    return render("tuning/view.html", record=tuning, view=globals(), charts=charts)


register(Tuning, ResultView(show_tuning, _html, lambda _: "Loader settings"))
