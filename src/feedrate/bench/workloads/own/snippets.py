"""The code that a verdict gives the user to paste, after the line that makes their loader."""

from feedrate.bench.workloads.own.facts import CapturedFacts, needed
from feedrate.measure import frameworks
from feedrate.measure.timing import Settings

_NO_WORKERS: Settings = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}


def for_torch(facts: CapturedFacts, settings: Settings) -> str:
    if constructor := frameworks.constructor_of(facts.framework) or facts.subclass:
        arguments = frameworks.as_arguments({**_NO_WORKERS, **settings}, facts.framework)
        lines = [f"settings = dict({arguments})", f"# Pass them to {constructor}, as **settings."]
        return "\n".join(lines + _on_persisting(facts, settings))
    return "import torch\n" + _new_loader(facts, "torch.utils.data.DataLoader", settings)


def for_feedrate(facts: CapturedFacts, settings: Settings) -> str:
    if facts.framework != "transformers":
        return "import feedrate\n" + _new_loader(facts, "feedrate.DataLoader", settings)
    # A prepared trainer takes no workers for "auto".
    numbered = _NO_WORKERS if settings["num_workers"] == "auto" else _NO_WORKERS | settings
    names = frameworks.renamed(numbered, facts.framework)
    lines = [f"trainer.args.{name} = {value!r}" for name, value in names.items()]
    return "\n".join(["import feedrate", *lines, "feedrate.prepare(trainer)"])


def for_wrapper(facts: CapturedFacts, wrapper: str, requires: str, settings: Settings) -> str:
    """`wrapper` is a class of `feedrate.bench.wrappers`, as `module:Class`."""
    module, _, kind = wrapper.partition(":")
    lines = [f"from {module} import {kind}  # pip install {requires}"]
    if facts.bare_batch_size:
        lines = ["import torch", *lines, _new_loader(facts, "torch.utils.data.DataLoader", {})]
    name = _name(facts)
    arguments = ", ".join([name, *_written(settings)])
    lines.append("# It is no DataLoader: Lightning and Accelerate would not split it over ranks.")
    lines += ["# It does not call your worker_init_fn."] * ("worker_init_fn" in facts.arguments)
    return "\n".join([*lines, *_comments(facts, settings), f"{name} = {kind}({arguments})"])


def _new_loader(facts: CapturedFacts, kind: str, settings: Settings) -> str:
    name = _name(facts)
    if size := facts.bare_batch_size:
        parts = ["dataset", f"batch_size={size}", *["shuffle=True"] * (not facts.is_stream)]
    else:
        parts = [f"{each}={name}.{each}" for each in needed(facts.arguments, settings)]
    rows = [", ".join(each) for each in (parts[:3], parts[3:], _written(settings)) if each]
    call = f"{name} = {kind}(\n" + "".join(f"    {row},\n" for row in rows) + ")"
    return "\n".join([*_comments(facts, settings), call])


def _name(facts: CapturedFacts) -> str:
    # Lightning and the Trainer wrap a loader only after the user's code has returned it.
    return "loader" + facts.holder * (facts.framework != "transformers")


def _comments(facts: CapturedFacts, settings: Settings) -> list[str]:
    is_inside = facts.framework == "timm" and not facts.holder
    inside = "# Under timm's prefetcher, the DataLoader is its attribute `loader`."
    ours = "# This leaves out what feedrate.DataLoader added, such as `device` and `on_error`."
    return [inside] * is_inside + [ours] * facts.is_ours + _on_persisting(facts, settings)


def _on_persisting(facts: CapturedFacts, settings: Settings) -> list[str]:
    is_new = settings.get("persistent_workers") and not facts.settings.get("persistent_workers")
    return ["# Persistent workers miss what your loop changes in the dataset."] if is_new else []


def _written(settings: Settings) -> list[str]:
    return [f"{name}={value!r}" for name, value in settings.items() if value is not False]
