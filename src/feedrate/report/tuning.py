"""A tuning, in words and tables."""

from rich.console import Group, RenderableType

from feedrate.records.timing import Trial
from feedrate.records.tuning import OWN_SETTINGS, Comparison, Tuning
from feedrate.report.text import Sheet, format_settings, notice_lines, plain
from feedrate.units import format_bytes, format_count, format_rate, format_seconds

_MOST_ROWS = 20


def show_tuning(tuning: Tuning) -> RenderableType:
    parts: list[RenderableType] = [plain(origin(tuning)), "", trial_sheet(tuning, _MOST_ROWS), ""]
    if tuning.comparisons:
        parts += [comparison_sheet(tuning), ""]
    own = next((each for each in tuning.comparisons if each.baseline == OWN_SETTINGS), None)
    if own and own.tie:
        parts.append(plain("Your own settings are as good, as far as these trials can tell."))
    return Group(*parts, *notice_lines(tuning.notices), plain(verdict(tuning), "bold"))


def origin(tuning: Tuning) -> str:
    trials = format_count(len(tuning.trials), "trial")
    what = f"{tuning.strategy} search: {trials} in {format_seconds(tuning.seconds)}"
    if tuning.remembered:
        return (
            f"Remembered from {tuning.measured_at} ({what}). fresh=True or --fresh measures again."
        )
    return what[0].upper() + what[1:] + "."


def verdict(tuning: Tuning) -> str:
    speed = format_rate(tuning.samples_per_second)
    again = " when timed again" if tuning.comparisons else ""
    return f"Best, at {speed} samples/s{again}: {format_settings(tuning.settings)}"


def trial_line(trial: Trial) -> str:
    speed = trial.samples_per_second
    outcome = f"{format_rate(speed)} samples/s" if speed else trial.reason
    return f"{'checking ' * (trial.stage == 'confirm')}{format_settings(trial.settings)}: {outcome}"


def trial_sheet(tuning: Tuning, most: int | None = None) -> Sheet:
    """The search's trials, the fastest first, and every trial that went wrong."""
    trials = [trial for trial in tuning.trials if trial.stage == "search" or not trial.timing]
    trials.sort(key=lambda trial: -(trial.samples_per_second or 0))
    busy = any(trial.timing and trial.timing.utilisation is not None for trial in trials)
    wrong = any(trial.reason for trial in trials)
    names = list(dict.fromkeys(name for trial in trials for name in trial.settings))
    rows = []
    for trial in trials[:most]:
        figures = ["-"] * (3 + busy)
        if timing := trial.timing:
            figures = [
                format_rate(trial.samples_per_second or 0),
                format_seconds(timing.first_batch_seconds),
                format_bytes(timing.peak_memory_bytes),
                *[f"{timing.utilisation or 0:.0%}"] * busy,
            ]
        values = ["-" if (value := trial.settings.get(n)) is None else str(value) for n in names]
        reason = "as a check: " * (trial.stage == "confirm") + trial.reason
        rows.append([*values, *figures, *[reason] * wrong])
    header = [*names, "samples/s", "first batch", "memory", *["step busy"] * busy, *[""] * wrong]
    if len(trials) > len(rows):
        rows.append([f"{len(trials) - len(rows)} more", *[""] * (len(header) - 1)])
    return Sheet(header, rows, left=[len(header) - 1] * wrong)


def comparison_sheet(tuning: Tuning) -> Sheet:
    rows = [
        [
            each.baseline,
            format_settings(each.settings),
            format_rate(each.samples_per_second),
            _gain(each, tuning),
        ]
        for each in tuning.comparisons
    ]
    return Sheet(["against", "", "samples/s", "gain"], rows, left=(0, 1, 3))


def _gain(comparison: Comparison, tuning: Tuning) -> str:
    if comparison.settings == tuning.settings:
        return "the same settings"
    low, high = comparison.interval
    return f"{'tie' if comparison.tie else f'{comparison.gain:.2f}x'} ({low:.2f} to {high:.2f})"
