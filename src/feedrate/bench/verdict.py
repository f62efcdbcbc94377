"""The recommendation: which loader to use, what it was shown to beat, and what is still open."""

import math
import statistics
from collections.abc import Iterator, Sequence

from feedrate.bench.epochs import BRIEF_EPOCH
from feedrate.bench.ranking import Contest, Rules
from feedrate.bench.result import LoaderResult
from feedrate.measure.stats import SMALLEST_DIFFERENCE, SpeedRatio, rounds_to_settle
from feedrate.measure.timing import format_settings
from feedrate.report.text import join_names
from feedrate.units import format_bytes, format_count, format_large, format_rate, format_seconds

_GOOD_UTILISATION = 0.9  # MLPerf Storage's bar for an accelerator's utilisation.
_WORTH_TROUBLE = 1.1  # A lead that is not shown has to look this large to beat a simpler loader.


def recommend(
    results: Sequence[LoaderResult], rules: Rules, tokens_per_sample: int | None = None
) -> tuple[str | None, str]:
    """Return the loader to use, and a few lines that say why."""
    contest = Contest([each for each in results if each.scenario == "local"], rules)
    if not contest.loaders:
        return None, "No loader could be ranked."
    if rules.baseline and rules.baseline not in contest.results:
        return None, "Your own loader could not be ranked, so no gain was shown. Change nothing."
    best = _choose(contest)
    headline = _headline(contest, best, tokens_per_sample)
    return best, "\n".join([headline, *_comparisons(contest, best), *_costs(contest.results[best])])


def _choose(contest: Contest) -> str:
    """Of those about as fast as the leader, take the least trouble. Only a shown gain counts."""
    candidates = contest.leaders()
    if baseline := contest.rules.baseline:
        gains = [name for name in contest.loaders if contest.ratio(name, baseline).is_gain]
        candidates = gains or [baseline]

    def is_close(name: str) -> bool:
        lead = contest.ratio(candidates[0], name)
        return not lead.is_gain and lead.value < _WORTH_TROUBLE

    def trouble(name: str) -> tuple[bool, bool]:
        return contest.results[name].conversion is not None, name not in ("torch", "torch-tv")

    return min(filter(is_close, candidates), key=trouble)


def _headline(contest: Contest, best: str, tokens_per_sample: int | None) -> str:
    result = contest.results[best]
    rate = statistics.median(result.speeds)
    speed = f"{format_rate(rate)} samples/s"
    if tokens_per_sample:
        speed += f" ({format_large(rate * tokens_per_sample)} tokens/s)"
    if seconds := contest.epoch_seconds(best):
        epoch = format_count(contest.rules.epoch_samples or 0, "sample")
        speed = f"{format_seconds(seconds)} for an epoch of {epoch}, and {speed} sustained"
    if best == contest.rules.baseline:
        return f"Keep {best}: {speed}. No other loader was shown to be faster."
    how = f" with {format_settings(result.settings)}" if result.settings else ""
    return f"Use {best}{how}: {speed}."


def _comparisons(contest: Contest, best: str) -> Iterator[str]:
    """Yield a line for each of the three words. The reference and the nearest rival get figures."""
    ratios = {name: contest.ratio(best, name) for name in contest.loaders if name != best}

    def told(names: list[str]) -> list[str]:
        """Of loaders in the order of their speed, return those whose ratio is worth giving."""
        first = [name for name in names if name == contest.reference]
        return list(dict.fromkeys([*first, *names[:1]]))

    for name in told([name for name, ratio in ratios.items() if ratio.is_gain]):
        theirs = contest.epoch_seconds(name)
        epoch = f", whose epoch takes {format_seconds(theirs)}" if theirs else ""
        yield f"Faster than {name}{epoch}: {_figure(ratios[name])}."
    for name in [name for name, ratio in ratios.items() if ratio.differs and not ratio.is_gain][:1]:
        yield f"Slower than {name}: {_figure(ratios[name])}."
    if ties := [name for name, ratio in ratios.items() if ratio.is_tie]:
        yield f"Tie with {join_names(ties)}: shown to be within {SMALLEST_DIFFERENCE:.0%}."
    if undecided := [name for name, ratio in ratios.items() if ratio.is_undecided]:
        figures = [f"{name}: {_figure(ratios[name])}" for name in told(undecided)]
        rest = [name for name in undecided if name not in told(undecided)]
        against = ", and against ".join([*figures, *([join_names(rest)] if rest else [])])
        yield f"Undecided against {against}. {_remedy(contest, best, undecided)}"


def _figure(ratio: SpeedRatio) -> str:
    if not ratio.has_interval:
        return f"{ratio.value:.2f}x in {format_count(ratio.rounds, 'run')}, too few for an interval"
    figure = f"{ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
    if ratio.is_undecided and not ratio.low <= 1 <= ratio.high:
        return f"{figure}, which may still be within {SMALLEST_DIFFERENCE:.0%}"
    return figure


def _remedy(contest: Contest, best: str, undecided: list[str]) -> str:
    """Say what would settle the nearest rival, if the spread and the ratio stayed as they are."""
    ratio, looks = contest.ratio(best, rival := undecided[0]), contest.rules.repeated_looks
    if not ratio.has_interval:
        return "More --runs would give one."
    pair = [contest.results[name] for name in (best, rival)]
    if contest.needs_longer_runs(best, rival):
        epoch = max((each.samples or 0) / min(each.speeds) for each in pair)
        option = f"--run-time {math.ceil(epoch / BRIEF_EPOCH)}s"
        return (
            f"It depends on the restart of an epoch, which longer runs would show: pass {option}."
        )
    if (rounds := rounds_to_settle(ratio, repeated_looks=looks)) is None:
        return "Only a quieter machine would settle it."
    rounds = rounds if rounds < 20 else 10 * math.ceil(rounds / 10)  # It is a rough forecast.
    option = f"--runs {rounds}"
    if looks and len(pair[0].runs) == len(pair[1].runs):  # Or one would be dropped again.
        seconds = sum(
            (rounds if name in (best, *undecided) else len(result.runs))
            * (result.median(lambda timing: timing.total_seconds) or 0)
            for name, result in contest.results.items()
        )
        # A quarter more is for starting and ending the runs.
        option = f"--budget {math.ceil(1.25 * seconds / 60)}min"
    what = "it" if len(undecided) == 1 else f"it for {rival}"
    return f"At this spread, about {rounds} rounds would settle {what}: pass {option}."


def _costs(result: LoaderResult) -> Iterator[str]:
    if cost := result.conversion:
        took, size = format_seconds(cost.seconds), format_bytes(cost.size_bytes)
        yield f"Converting {format_count(result.samples or 0, 'sample')} took {took} and {size}."
    if not result.decodes:
        yield "It stores its samples decoded, so it does less work than the loaders that decode."
    if (busy := result.median(lambda timing: timing.utilisation)) is not None:
        limit = "not" if busy >= _GOOD_UTILISATION else "still"
        yield f"The step is busy {busy:.0%} of the time, so loading is {limit} the limit."
