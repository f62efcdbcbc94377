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
    for path in folder.glob("*/seen"):
        if (each := observation.load(path)) and each.totals.steps >= _FEWEST_STEPS:
            seen.append(observation.with_workers(each, path.parent))
    seen.sort(key=lambda each: (each.is_evaluation, each.loader.name, each.rank))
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
    return Watched(tuple(diagnoses), tuple(notices), machine)
