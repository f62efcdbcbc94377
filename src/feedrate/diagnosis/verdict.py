"""Turns a breakdown into a diagnosis, and names the bottleneck."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from feedrate.diagnosis import advice
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import Observation
from feedrate.diagnosis.result import Bottleneck, Diagnosis, Interval, SlowSample
from feedrate.notices import Notice
from feedrate.system.machine import Machine, tightest

FINE = 0.05
"""A share of waiting below this is no bottleneck."""
_SLOW_SAMPLE = 5  # Times the usual one.
_LINES = 10

_STALE = Notice(
    "stale-epoch",
    "Its DistributedSampler gave the same order in two epochs.",
    "Call sampler.set_epoch(epoch) before each.",
)


def diagnose_observation(seen: Observation, machine: Machine) -> Diagnosis:
    """Diagnose real training from what was watched so far. Its advice is predicted, not tried."""
    totals, breakdown = seen.totals, Breakdown.of(seen)
    cpus = max(1, int(tightest(machine.cpu_limits).value / seen.local_ranks))
    share, whole = totals.wait_share, totals.waited_seconds + totals.step_seconds
    found = Diagnosis(
        seen.loader.name,
        "none",
        share,
        ceiling=None if share is None else 1 / max(1 - share, 1e-4),
        batches_per_second=totals.batches / (whole or 1),
        batch_size=breakdown.batch_size,
        step_seconds=totals.step_seconds / totals.steps if totals.steps else None,
        workers=seen.loader.workers,
        machine=replace(machine, cpus=cpus, local_ranks=seen.local_ranks),
        rank=seen.rank,
        notices=_run_notices(seen),
        traffic=seen.traffic,
        waited_seconds=totals.waited_seconds,
    )
    starting = breakdown.first_startup + breakdown.costs.start_wait * max(totals.epochs - 1, 0)
    found = explain(found, breakdown, starting / max(totals.batches, 1))
    if found.bottleneck == "none" or not totals.batches:
        return found
    changes = [change.advice() for change in advice.changes(breakdown, found)]
    return replace(found, advice=advice.in_order(changes + advice.bound(breakdown, found)))


def _run_notices(seen: Observation) -> tuple[Notice, ...]:
    notices = [_STALE] * seen.stale_epoch
    if seen.kept_without_workers:
        message = f"--auto gave this loader no workers, because {seen.kept_without_workers}."
        remedy = (
            "If it is right with workers, give it num_workers=1 or more in the script, or use "
            'feedrate.DataLoader with num_workers="auto".'
        )
        notices.append(Notice("no-workers", message, remedy))
    return tuple(notices)


def explain(found: Diagnosis, breakdown: Breakdown, starting: float) -> Diagnosis:
    """Fill in the causes. `starting` is each batch's share of an epoch's start."""
    work, costs, step = breakdown.seen.work, breakdown.costs, found.step_seconds
    usual = costs.load / breakdown.batch_size
    usual = max(usual, work.steady.costs.load_seconds / max(work.steady.samples, 1))
    found = replace(
        found,
        startup_seconds=costs.start_wait,
        startup_cpu_seconds=work.start_cpu_seconds / max(work.starts, 1),
        stages=breakdown.by(lambda site: site.stage),
        parts=breakdown.by(lambda site: site.part),
        lines=breakdown.by(lambda site: site.line)[:_LINES],
        slowest=tuple(
            SlowSample(n, s) for n, s in work.slowest.items() if s > _SLOW_SAMPLE * usual + 0.02
        ),
        cores_needed=(costs.cpu + costs.send + costs.receive) / step
        if step and costs.cpu
        else None,
        trace=tuple(
            Interval(track, *span) for track, spans in work.tracks.items() for span in spans
        ),
    )
    return replace(found, bottleneck=_bottleneck(found, breakdown, starting))


def slow_ranks(seconds: Sequence[tuple[int, float]]) -> list[Notice]:
    """Name a rank that is much slower than the others, from each one's time to load a batch."""
    if len(seconds) < 2:
        return []
    rank, slowest = max(seconds, key=lambda pair: pair[1])
    others = statistics.median(each for number, each in seconds if number != rank)
    if not others or slowest < 1.5 * others:
        return []
    message = f"Rank {rank} takes {slowest / others:.1f}x as long to load a batch as the others."
    return [
        Notice(
            "slow-rank", message, "They wait for it in each step. Look at its share and its disk."
        )
    ]


def _bottleneck(found: Diagnosis, breakdown: Breakdown, starting: float) -> Bottleneck:
    if not breakdown.seen.totals.batches or (
        found.wait_share is not None and found.wait_share < FINE
    ):
        return "none"
    waiting = (found.wait_share or 1) / found.batches_per_second
    if starting > waiting / 2:
        return "startup"
    # What the consumer's own thread does counts in full, and workers share the rest.
    costs = breakdown.costs
    if max(costs.receive, costs.sampler) > (waiting - starting) / 2:
        return "transfer" if costs.receive > costs.sampler else "other"
    return found.stages[0].stage if found.stages else "other"
