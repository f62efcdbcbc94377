"""`feedrate run`: starts a program with its loaders watched, and gathers what they saw."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from feedrate.diagnosis import observation, verdict
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import AUTO, FOLDER, Observation
from feedrate.diagnosis.result import Watched
from feedrate.notices import Notice
from feedrate.system.injection import import_failure, run_with_hooks
from feedrate.system.machine import describe_machine
from feedrate.system.scratch import scratch_folder

_FEWEST_STEPS = 2
_NO_LOADER = Notice(
    "no-loader",
    "feedrate saw no DataLoader give more than a batch or two.",
    "Python's -I, -E and -S options keep it out. For another kind of loader, use feedrate.watch.",
)


def run(command: Sequence[str], *, auto: bool) -> tuple[int, Watched]:
    """Return the command's exit status, which is negative for a signal, and the verdict."""
    with scratch_folder() as folder:
        environ = {FOLDER: str(folder), AUTO: "1" * auto}
        status = run_with_hooks(command, "feedrate.diagnosis.injected", folder, environ)
        return status, _gather(folder)


def _gather(folder: Path) -> Watched:
    machine, seen = describe_machine(with_gpus=False), list[Observation]()
    by_rank, by_name = defaultdict[int, list[Observation]](list), defaultdict[str, float](float)
    for path in folder.glob("*/seen"):
        if (each := observation.load(path)) and each.work.tracks["training"]:
            by_rank[each.rank].append(each)
            by_name[each.loader.name] += each.totals.waited_seconds
            if each.totals.steps >= _FEWEST_STEPS:
                seen.append(observation.with_workers(each, path.parent))
    seen.sort(key=lambda e: (e.is_evaluation, -by_name[e.loader.name], e.loader.name, e.rank))
    diagnoses = [verdict.diagnose_observation(each, machine) for each in seen]
    loads: dict[str, dict[int, float]] = defaultdict(dict)
    for each in seen:
        loads[each.loader.name][each.rank] = Breakdown.of(each).costs.load
    waited_for = {found.loader for found in diagnoses if found.bottleneck != "none"}
    notices = [n for name in sorted(waited_for) for n in verdict.slow_ranks([*loads[name].items()])]
    if failure := import_failure(folder):
        notices.append(Notice("not-installed", failure, "Install it there."))
    elif not seen:
        notices.append(_NO_LOADER)
    waited, seconds = max(map(_waited_and_elapsed, by_rank.values()), default=(None, None))
    return Watched(tuple(diagnoses), tuple(notices), machine, seconds, waited)


def _waited_and_elapsed(loaders: list[Observation]) -> tuple[float, float]:
    """Of one rank. Imports and set-up are left out, since they would swamp a short run."""
    ends = (sum(each.work.tracks["training"][-1][1:]) for each in loaders)
    seconds = max(ends) - min(each.began for each in loaders)
    return min(sum(each.totals.waited_seconds for each in loaders), seconds), seconds
