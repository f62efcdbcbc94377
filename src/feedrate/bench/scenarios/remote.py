"""The paper's remote experiment: whole epochs from S3, each paired with the same from the disk."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from feedrate.bench.result import LoaderResult
from feedrate.bench.runner.client import AdapterClient
from feedrate.bench.runner.plan import Plan
from feedrate.bench.runner.protocol import Consumer, RemoteSpec
from feedrate.bench.runner.s3.bucket import objects_of
from feedrate.bench.workloads.images.workload import Workload
from feedrate.system.scratch import scratch_folder

_OUR_BUCKET = "s3://feedrate"
_STEPS_A_BATCH = 2  # Of the fastest local loader, so that at least one keeps up with ease.


def run_remote(
    plan: Plan,
    entries: Mapping[str, AdapterClient],
    local: Sequence[LoaderResult],
    earlier: Sequence[LoaderResult],
    runs: int,
    report: Callable[[str], None],
) -> Iterator[list[LoaderResult]]:
    """The results so far, each time that they grow. `local` has the ranked loaders, best first.

    It goes on from the `earlier` results of an interrupted benchmark.
    """
    lacking = {each.loader: entries[each.loader].contender.lacks("remote") for each in local}
    able = [each for each in local if not lacking[each.loader]]
    unable = [
        LoaderResult(name, "unsupported", "remote", reason=why)
        for name, why in lacking.items()
        if why
    ]
    yield unable
    if not able:
        return
    consumer, results = _consumer(plan, able), dict[str, list[LoaderResult]]()
    with contextlib.ExitStack() as stack:
        places: dict[str, RemoteSpec] = {}
        for name in (each.loader for each in able):
            report(f"{name}: {'uploading' if plan.bucket else 'listing its files'}")
            places[name] = stack.enter_context(_published(entries[name], plan, len(places)))
            kept = {e.link: e for e in earlier if (e.loader, e.consumer) == (name, str(consumer))}
            results[name] = [
                kept.get(link)
                or _prepare(entries[name], replace(places[name], link=link), consumer, report)
                for link in plan.options.links
            ]
            yield [*chain(*results.values()), *unable]
        for number in range(1, runs + 1):
            way = 1 if number % 2 else -1
            for each in able[::way]:
                if all(len(result.runs) >= number for result in results[each.loader]):
                    continue
                report(f"{(name := each.loader)}: remote run {number} of {runs}")
                here = replace(entries[name], consumer=consumer)
                results[name] = _round(here, each, places[name], results[name], way)
                yield [*chain(*results.values()), *unable]


def _prepare(
    entry: AdapterClient, place: RemoteSpec, consumer: Consumer, report: Callable[[str], None]
) -> LoaderResult:
    """Tuned with no step, or every setting that keeps up would tie."""
    lead = f"{entry.contender.name}, {place.link}"
    there = replace(entry, scenario="remote", faraway=place, consumer=Consumer())
    done = there.prepare(lambda stage: report(f"{lead}: {stage}"))
    return replace(done, link=place.link, consumer=str(consumer))


def _round(
    entry: AdapterClient,
    local: LoaderResult,
    place: RemoteSpec,
    results: list[LoaderResult],
    way: int,
) -> list[LoaderResult]:
    """One run from the disk and one over each link, there or back."""
    if all(each.status != "ok" for each in results):
        return results

    def run(result: LoaderResult) -> LoaderResult:
        faraway = replace(place, link=result.link) if result.link else None
        there = replace(entry, faraway=faraway)
        return _run(there, result) if result.status == "ok" else result

    paired, *done = [run(each) for each in [replace(local, runs=()), *results][::way]][::way]
    return [_with_pair(each, paired) for each in done]


def _consumer(plan: Plan, able: Sequence[LoaderResult]) -> Consumer:
    if (given := plan.options.consumer) != Consumer():
        return given
    best = next((each for each in able if not each.decoder.startswith("none")), able[0])
    return Consumer(
        round(_STEPS_A_BATCH * plan.data.batch_size / (best.samples_per_second or 1), 4)
    )


@contextlib.contextmanager
def _published(entry: AdapterClient, plan: Plan, number: int) -> Iterator[RemoteSpec]:
    real, marked = entry.folders
    parts = {"real": (plan.data, real), "marked": (Workload.load(plan.marked_file), marked)}
    objects = {
        f"{number}/{name}/{key}": path
        for name, (data, folder) in parts.items()
        for key, path in objects_of(data, folder / "data").items()
    }
    if bucket := plan.bucket:
        with bucket.holding(objects):
            yield RemoteSpec(f"{bucket.url}/{number}", endpoint=bucket.endpoint)
    else:
        with scratch_folder() as scratch:
            (file := scratch / "objects.json").write_text(json.dumps(objects), "ascii")
            yield RemoteSpec(f"{_OUR_BUCKET}/{number}", objects=str(file))


def _run(entry: AdapterClient, result: LoaderResult) -> LoaderResult:
    """The speed is that of the whole first epoch, with the wait for its first batch."""
    with entry.start_run(result.settings, epochs=entry.plan.options.epochs) as job:
        job.process.await_ready()
        done = entry.run(result, job)
    if done.status != "ok":
        return done
    *earlier, run = done.runs
    speed = run.timing.epoch_samples[0] / run.timing.epoch_seconds[0]
    latest = replace(run, timing=replace(run.timing, samples_per_second=speed))
    return replace(done, runs=(*earlier, latest))


def _with_pair(result: LoaderResult, local: LoaderResult) -> LoaderResult:
    if result.status == "ok" and local.status != "ok":
        reason = f"from the disk, {local.reason}"
        return replace(result, status=local.status, reason=reason, remedy=local.remedy)
    return replace(result, local_runs=(*result.local_runs, *local.runs))
