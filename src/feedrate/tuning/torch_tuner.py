"""Tunes a torch DataLoader: reuses a remembered result, or probes the loader and searches."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from feedrate.errors import InputError, RunError
from feedrate.measure import torch_loader
from feedrate.measure.session import Session
from feedrate.measure.steps import EmulatedStep
from feedrate.measure.timing import Settings
from feedrate.measure.torch_trials import under_test
from feedrate.notices import Notice
from feedrate.report.text import join_names
from feedrate.system.jobs.outcome import Outcome
from feedrate.torch_internals import LoaderIterator
from feedrate.tuning.auto import tune_by_racing
from feedrate.tuning.candidates import (
    CandidateBuilder,
    FreeResources,
    ResourceLimits,
    SearchOptions,
    baselines_of,
    grids_of,
)
from feedrate.tuning.dpt import tune_on_grid
from feedrate.tuning.probe import profile_loader
from feedrate.tuning.remembered import TuningStore
from feedrate.tuning.result import OWN_SETTINGS, Tuning
from feedrate.tuning.search.prior import Prior
from feedrate.tuning.signature import DatasetSignature
from feedrate.tuning.trials import run_search


def tune_dataloader(
    loader: DataLoader[Any], strategy: str, options: SearchOptions, session: Session, *, fresh: bool
) -> Tuning:
    _check_tunable(loader, options)
    grids = grids_of(loader, options.space, session.machine)
    session.progress.update("probing the dataset")
    store = TuningStore(loader, strategy, replace(options, space=options.space and grids), session)
    holds = partial(_holds_for, own=torch_loader.own_settings(loader))
    if earlier := session.ranks.broadcast(None if fresh else store.recall(holds)):
        return _reused(earlier, loader, options)

    if strategy == "grid":
        grid = partial(tune_on_grid, space=grids, baselines=baselines_of(loader, session.machine))
        tuning = run_search(session, under_test(loader, store.signature.sample_bytes), grid)
    else:
        tuning = _probe_and_race(loader, options, store.signature, session)
    notices = (*tuning.notices, *_cautions(loader, options, tuning))
    tuning = replace(tuning, kwargs=_as_kwargs(loader, tuning.settings), notices=notices)
    not_stored = session.ranks.broadcast([] if session.ranks.rank else store.remember(tuning))
    return replace(tuning, notices=(*notices, *not_stored))


def _check_tunable(loader: DataLoader[Any], options: SearchOptions) -> None:
    if torch_loader.is_on_ray(loader):
        raise InputError('this loader\'s workers run on Ray, where num_workers="auto" tunes them.')
    if torch_loader.is_auto(loader):
        raise InputError(
            'this loader has num_workers="auto", and tunes itself as it runs. To find fixed '
            "settings, give it a number."
        )
    for name, value in vars(loader).items():
        if name != "_iterator" and isinstance(value, DataLoader | LoaderIterator):
            raise InputError(
                f"{type(loader).__name__} draws its batches from `{name}`, which new settings "
                "would not reach. Tune the plain DataLoader, or pass a function that builds this "
                'one: tune(build, space={"num_workers": [1, 2, 4]}).'
            )
    if options.batch_sizes and not torch_loader.can_resize(loader):
        raise InputError(
            "batch_sizes needs a loader that was given a batch_size. With a batch sampler of your "
            'own, pass a function that builds the loader: tune(build, space={"size": [32, 64]}).'
        )


def _probe_and_race(
    loader: DataLoader[Any], options: SearchOptions, signature: DatasetSignature, session: Session
) -> Tuning:
    machine, free = session.machine, FreeResources.of(session)
    profile = profile_loader(loader, signature, session, free.memory_bytes)
    builder = CandidateBuilder(loader, options, machine, session.own_step, session.can_pin)
    if isinstance(profile, Outcome):
        candidates = builder.without_profile(
            with_workers=profile.code not in ("shm", "memory-limit")
        )
        message = f"The probe with one worker failed, so few settings were tried: {profile.reason}."
        notices = [Notice("no-profile", message)]
    else:
        prior = Prior(
            profile,
            torch_loader.other_settings(loader) | {"batch_size": None},
            machine.cpus,
            torch_loader.epoch_batches(loader),
            emulated_step=isinstance(session.step, EmulatedStep),
            gpu=bool(machine.gpus),
        )
        candidates, notices = builder.within(ResourceLimits(free, prior))
    if machine.gpus and not builder.can_pin:
        message = "pin_memory was not tried, since it would start CUDA on the current device."
        remedy = "Tune once your model is on the GPU, after torch.cuda.set_device."
        notices.append(Notice("not-pinned", message, remedy))
    if not candidates.choices:
        raise RunError(
            f"none of the settings that may be chosen fit. {notices[0] if notices else ''}"
        )
    race = partial(tune_by_racing, candidates=candidates, timeout=session.limits.timeout_seconds)
    tuning = run_search(session, under_test(loader, signature.sample_bytes), race)
    return replace(tuning, notices=(*notices, *tuning.notices))


def _holds_for(tuning: Tuning, own: Settings) -> bool:
    """Whether a remembered tuning leaves these settings alone, or has shown a gain over them."""
    if tuning.settings == own:
        return True
    compared = [each for each in tuning.comparisons if each.settings == own]
    had_failed = any(trial.settings == own and trial.status != "ok" for trial in tuning.trials)
    return had_failed or any(each.justifies(tuning.settings) for each in compared)


def _reused(tuning: Tuning, loader: DataLoader[Any], options: SearchOptions) -> Tuning:
    """Fit a remembered tuning to this loader, which may differ in what does not affect speed."""
    kept = [notice for notice in tuning.notices if notice.code != "many-workers"]
    notices = dict.fromkeys([*kept, *_cautions(loader, options, tuning)])
    own, kwargs = torch_loader.own_settings(loader), _as_kwargs(loader, tuning.settings)
    still_true = (
        each for each in tuning.comparisons if each.baseline != OWN_SETTINGS or each.settings == own
    )
    return replace(
        tuning,
        kwargs=kwargs,
        comparisons=tuple(still_true),
        notices=tuple(notices),
        remembered=True,
    )


def _as_kwargs(loader: DataLoader[Any], settings: Settings) -> Settings:
    """The settings as arguments of DataLoader, with those that it refuses without workers reset."""
    kwargs = {name: value for name, value in settings.items() if name != "worker_threads"}
    if not settings["num_workers"]:
        idle = {"timeout": 0, "persistent_workers": False, "multiprocessing_context": None}
        kwargs |= {name: value for name, value in idle.items() if getattr(loader, name)}
    return kwargs


def _cautions(loader: DataLoader[Any], options: SearchOptions, tuning: Tuning) -> list[Notice]:
    notices, chosen = [], tuning.settings
    if chosen["num_workers"] > max(tuning.machine.cpus, loader.num_workers):
        # They are said to pay only against settings that would draw no warning.
        gains = [
            f" They are {each.gain:.2f}x as fast as {each.baseline}."
            for each in tuning.comparisons
            if each.is_gain and 0 < each.settings["num_workers"] <= tuning.machine.cpus
        ]
        message = "torch will warn that there are more workers than CPUs."
        notices.append(Notice("many-workers", message + "".join(gains[:1])))
    if torch_loader.is_stream(loader):
        message = "Each worker repeats all of an IterableDataset, unless it shards itself."
        kept = chosen["num_workers"] == loader.num_workers and not (options.space or options.allow)
        remedy = "So the worker count stays." if kept else "Make sure that this one does."
        notices.append(Notice("iterable", message, remedy))
    if loader.worker_init_fn and loader.num_workers and not chosen["num_workers"]:
        message = "With no workers, your worker_init_fn is never called."
        remedy = 'If the dataset needs it, pass space={"num_workers": [1, 2, 4]}.'
        notices.append(Notice("worker-init", message, remedy))
    if "worker_threads" in chosen:
        message = f"This needs worker_threads={chosen['worker_threads']}, which DataLoader lacks."
        notices.append(Notice("threads", message, "feedrate.tune(loader).loader() applies it."))
    if chosen["num_workers"] and (names := torch_loader.unsendable(loader)):
        message = (
            f"A plain DataLoader cannot send {join_names(names)} to workers that are not forked."
        )
        remedy = "Use feedrate.tune(loader).loader(), which can, or define them in a module."
        notices.append(Notice("unpicklable", message, remedy))
    return notices
