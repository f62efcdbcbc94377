"""Turns a breakdown into a diagnosis, and names the bottleneck."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from feedrate.diagnosis import advice
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import Observation
from feedrate.diagnosis.result import Bottleneck, Diagnosis, Interval, SlowSample
from feedrate.measure.costs import FINE_WAIT_SHARE
from feedrate.notices import Notice
from feedrate.system.machine import Machine, tightest
from feedrate.units import format_seconds

_WORTH_FUSING = 0.4  # Of a sample's time.
_SLOW_SAMPLE = 5  # Times the usual one.
_LINES = 10
_CROWDED = 0.3
_LEAST_QUEUED_SECONDS = 0.002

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
        batches=totals.batches,
        is_evaluation=seen.is_evaluation,
        first_batch_seconds=totals.epoch_change_seconds / max(totals.epochs, 1),
    )
    starting = breakdown.first_startup + breakdown.costs.start_wait * max(totals.epochs - 1, 0)
    batches = max(totals.batches, 1)
    found = explain(found, breakdown, starting / batches, totals.epoch_change_seconds / batches)
    if found.bottleneck == "none" or not totals.batches:
        return found
    changes = filter(advice.is_sure, (each.advice() for each in advice.changes(breakdown, found)))
    return replace(
        found,
        advice=advice.in_order([*changes, *advice.bound(breakdown, found)]),
        notices=(*found.notices, *fusing_notices(breakdown)),
    )


def fusing_notices(breakdown: Breakdown) -> list[Notice]:
    """Suggest the fused image path, without a gain: the model knows nothing of it."""
    if (share := breakdown.fusable_share) < _WORTH_FUSING:
        return []
    if breakdown.seen.loader.name.startswith("ImageFolder"):
        change = "feedrate.ImageDataset(root, transform) in place of ImageFolder"
    else:
        change = "feedrate.fuse(transform)(path) in place of Image.open and the transform"
    message = f"{share:.0%} of a sample's time goes to Pillow's decoding and to stock transforms."
    remedy = f"Try {change}. Printing feedrate.fuse(transform) says which steps get faster."
    return [Notice("fuse", message, remedy)]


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


def explain(
    found: Diagnosis, breakdown: Breakdown, starting: float, until_first: float
) -> Diagnosis:
    """Fill in the causes.

    `until_first` is each batch's share of the wait for an epoch's first batch, and `starting` the
    part of that which is not for loading it.
    """
    work, costs, step = breakdown.seen.work, breakdown.costs, found.step_seconds
    usual = costs.load / breakdown.batch_size
    usual = max(usual, work.steady.costs.load_seconds / max(work.steady.samples, 1))
    found = replace(
        found,
        startup_seconds=costs.start_wait,
        startup_cpu_seconds=work.start_cpu_seconds / max(work.starts, 1),
        queued_seconds=breakdown.queued / breakdown.batch_size,
        idle_workers=breakdown.idle_workers,
        contents=work.contents or None,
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
    if (bottleneck := _bottleneck(found, breakdown, starting, until_first)) == "none":
        return replace(found, bottleneck="none")
    notices, remote = (*found.notices, *_causes(breakdown)), advice.remote_needs(breakdown, found)
    return replace(found, bottleneck=bottleneck, notices=notices, remote=remote)


def _causes(breakdown: Breakdown) -> Iterator[Notice]:
    """Yield what slows loading and is no stage of it."""
    if idle := breakdown.idle_workers:
        yield Notice(
            "idle-workers",
            f"{idle} of its {breakdown.seen.loader.workers} workers got no samples of the stream.",
            "Split the data into at least as many shards as workers, or use fewer workers.",
        )
    if breakdown.queued > max(breakdown.costs.load / 2, _LEAST_QUEUED_SECONDS):
        queued, load = map(format_seconds, (breakdown.queued, breakdown.costs.load))
        yield Notice(
            "crowded-cpu",
            f"A batch of {load} queues another {queued} for a free CPU. That is not the storage.",
            "Look for other programs, or for more workers and threads than CPUs.",
        )


def other_programs(found: Diagnosis, other_load: float) -> list[Notice]:
    """Name a crowded CPU by what others took of it. Linux may spare a trial the queueing."""
    if other_load < _CROWDED or any(notice.code == "crowded-cpu" for notice in found.notices):
        return []
    message = f"Other programs took {other_load:.0%} of the CPUs during the trials."
    return [Notice("crowded-cpu", message, "Training may wait longer than the trials did.")]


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


def _bottleneck(
    found: Diagnosis, breakdown: Breakdown, starting: float, until_first: float
) -> Bottleneck:
    if not breakdown.seen.totals.batches or (
        found.wait_share is not None and found.wait_share < FINE_WAIT_SHARE
    ):
        return "none"
    waiting = (found.wait_share or 1) / found.batches_per_second
    if starting > waiting / 2:
        return "startup"
    if found.workers and until_first > waiting / 2:
        return "first-batch"
    # What the consumer's own thread does counts in full, and workers share the rest.
    costs = breakdown.costs
    is_most = max(costs.receive, costs.sampler) > (waiting - starting) / 2
    # On a crowded CPU, a handover waits for much longer than it computes.
    if is_most or breakdown.keeps_up(found.step_seconds or 0):
        return "transfer" if costs.receive > costs.sampler else "other"
    return found.stages[0].stage if found.stages else "other"
