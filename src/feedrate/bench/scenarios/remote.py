"""`--remote`: whole epochs from S3, each paired with the same epochs from the local disk."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from feedrate.bench.result import LoaderResult
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.protocol import Consumer, OnStage, RemoteSpec, RunLength
from feedrate.measure.experiment import Experiment
from feedrate.system.own_folder import files_in
from feedrate.system.scratch import scratch_folder

USUAL_RUNS = 5

_OUR_BUCKET = "s3://feedrate"
_STEP_IN_BATCHES = 2
"""The default step, over the fastest local loader's time for a batch, so that one keeps up."""


def run_remote(
    plan: Plan,
    clients: Mapping[str, AdapterClient],
    local: Sequence[LoaderResult],
    earlier: Sequence[LoaderResult],
    on_stage: OnStage,
) -> Iterator[list[LoaderResult]]:
    """Run the scenario, and yield all of its results each time that they grow.

    `local` has the ranked loaders, best first. `earlier` has an interrupted benchmark's results.
    """
    reasons = {each.loader: clients[each.loader].info.why_unsupported("remote") for each in local}
    able = {each.loader: each for each in local if not reasons[each.loader]}
    unsupported = [
        LoaderResult(name, "unsupported", "remote", reason=reason)
        for name, reason in reasons.items()
        if reason
    ]
    yield unsupported
    if not able:
        return
    consumer, runs = _consumer(plan, list(able.values())), plan.options.runs or USUAL_RUNS
    results: dict[str, list[LoaderResult]] = {}  # Each loader has one for each link.
    with contextlib.ExitStack() as stack:
        specs: dict[str, RemoteSpec] = {}
        for number, name in enumerate(able):
            on_stage(f"{name}: {'uploading' if plan.bucket else 'listing its files'}")
            specs[name] = stack.enter_context(_publish(clients[name], number))
            kept = {e.link: e for e in earlier if (e.loader, e.consumer) == (name, str(consumer))}
            results[name] = [
                kept.get(link)
                or _prepare(clients[name], replace(specs[name], link=link), consumer, on_stage)
                for link in plan.options.links
            ]
            yield [*chain(*results.values()), *unsupported]

        lagging = {name: _least_timed(each) for name, each in results.items()}
        experiment = Experiment({name: each.speeds for name, each in lagging.items() if each})
        for number, turns in experiment.rounds(runs):
            for name in turns:
                on_stage(f"{name}: remote run {number} of {runs}")
                client, reverse = replace(clients[name], consumer=consumer), number % 2 == 0
                results[name] = _take_turn(client, able[name], specs[name], results[name], reverse)
                if result := _least_timed(results[name]):
                    experiment.record(name, result.speeds[-1])
                else:
                    experiment.disqualify(name)
                yield [*chain(*results.values()), *unsupported]


def _least_timed(results: Sequence[LoaderResult]) -> LoaderResult | None:
    """Return the result that says which round a loader is in, or None if all links have failed."""
    running = [each for each in results if each.status == "ok"]
    return min(running, key=lambda each: len(each.runs), default=None)


def _consumer(plan: Plan, able: Sequence[LoaderResult]) -> Consumer:
    if plan.consumer != Consumer():
        return plan.consumer
    # A loader that stores decoded samples does less work, so it does not set the pace.
    best = next((each for each in able if each.decodes), able[0])
    batch_seconds = plan.data.batch_size / (best.samples_per_second or 1)
    return Consumer(round(_STEP_IN_BATCHES * batch_seconds, 4))


@contextlib.contextmanager
def _publish(client: AdapterClient, number: int) -> Iterator[RemoteSpec]:
    """Serve or upload a loader's converted files, or the originals if it converts nothing."""
    plan, objects = client.plan, dict[str, str]()
    for role, each in client.job_data().items():
        data = plan.marked if role == "marked" else plan.data
        assert data is not None
        paths = files_in(each.converted)
        converted = {path.relative_to(each.converted).as_posix(): str(path) for path in paths}
        files = converted or data.files()
        objects |= {f"{number}/{role}/{key}": path for key, path in files.items()}
    if bucket := plan.bucket:
        with bucket.holding(objects):
            yield RemoteSpec(f"{bucket.url}/{number}", endpoint=bucket.endpoint)
    else:
        with scratch_folder() as scratch:
            (file := scratch / "objects.json").write_text(json.dumps(objects), "ascii")
            yield RemoteSpec(f"{_OUR_BUCKET}/{number}", objects=str(file))


def _prepare(
    client: AdapterClient, spec: RemoteSpec, consumer: Consumer, on_stage: OnStage
) -> LoaderResult:
    # It is tuned with no step, or else all settings that keep up with the step would tie.
    remote = replace(client, scenario="remote", remote=spec, consumer=Consumer())
    done = remote.prepare(lambda stage: on_stage(f"{client.info.name}, {spec.link}: {stage}"))
    return replace(done, link=spec.link, consumer=str(consumer))


def _take_turn(
    client: AdapterClient,
    local: LoaderResult,
    spec: RemoteSpec,
    results: list[LoaderResult],
    reverse: bool,
) -> list[LoaderResult]:
    """Run a loader once from the disk and once over each link, in that order or in `reverse`."""

    def run(result: LoaderResult) -> LoaderResult:
        remote = replace(spec, link=result.link) if result.link else None
        return _run(replace(client, remote=remote), result) if result.status == "ok" else result

    way = -1 if reverse else 1
    from_disk, *done = [run(each) for each in [replace(local, runs=()), *results][::way]][::way]
    return [_paired_with(each, from_disk) for each in done]


def _run(client: AdapterClient, result: LoaderResult) -> LoaderResult:
    """Add a run whose speed is that of the whole first epoch, with the wait for its first batch."""
    done = client.run(result, RunLength(epochs=client.plan.options.epochs, whole=True))
    if done.status != "ok":
        return done
    *earlier, run = done.runs
    speed = run.timing.epoch_samples[0] / run.timing.epoch_seconds[0]
    latest = replace(run, timing=replace(run.timing, samples_per_second=speed))
    return replace(done, runs=(*earlier, latest))


def _paired_with(result: LoaderResult, from_disk: LoaderResult) -> LoaderResult:
    if result.status == "ok" and from_disk.status != "ok":
        reason = f"from the disk, {from_disk.reason}"
        return replace(result, status=from_disk.status, reason=reason, remedy=from_disk.remedy)
    return replace(result, local_runs=(*result.local_runs, *from_disk.runs))
