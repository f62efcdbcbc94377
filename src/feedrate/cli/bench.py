"""`feedrate bench`."""

import contextlib
import math
import os
import shutil
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from feedrate.cli.loader_options import NthLoaderOption
from feedrate.cli.output import HtmlPath, JsonPath, check_writable, save, show
from feedrate.cli.source_options import given, parse_where, with_source_options
from feedrate.errors import InputError
from feedrate.units import parse_bytes, parse_count, parse_counts, parse_seconds

if TYPE_CHECKING:
    from feedrate.bench.result import Link
    from feedrate.bench.runner.plan import BenchOptions

MAX_SAMPLES = 100_000_000
MAX_BATCH_SIZE = 65_536
MAX_LATENCY_SECONDS = 2


@with_source_options
def bench(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA | TARGET | -- COMMAND...]",
            help="A path or URL: class folders, a flat folder, a manifest, COCO, YOLO or "
            "VOC data, tar shards, a pack, Parquet, tokens, videos or recordings. Or a name: "
            "`cifar10`, `parquet`, `table`, `tokens`, `video` or `speech`. By default, noise. "
            "Or your own dataset or loader, as `tune` takes it: train.py:dataset, or "
            "-- python train.py --its --flags",
        ),
    ] = None,
    loaders: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Names, or your own as file.py:Class. By default, all."),
    ] = None,
    install: Annotated[
        bool, Option("--install", help="Install missing peers, each in its own environment.")
    ] = False,
    samples: Annotated[
        str | None, Option(metavar="N|all", help="Samples in an epoch. By default, a few thousand.")
    ] = None,
    budget: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="The time for the rounds, which end sooner if the leaders part. "
            "By default 30s to 80s, or four rounds if that is longer.",
        ),
    ] = None,
    runs: Annotated[
        int | None,
        Option(
            min=1, max=1000, metavar="N", help="Run every loader N times, in place of a budget."
        ),
    ] = None,
    run_time: Annotated[str, Option(metavar="TIME", help="The least that a run lasts.")] = "1s",
    step: Annotated[
        str | None, Option(metavar="TIME", help="Emulate a training step, such as 50ms.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Train a real model: resnet18, or fasterrcnn for boxes."),
    ] = None,
    size: Annotated[
        int | None,
        Option(min=32, max=4096, metavar="PIXELS", help="The side of delivered images or frames."),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The transform: imagenet, validation, deit, timm, timm-eval, simclr, dino or "
            "segmentation. By default it depends on the data.",
        ),
    ] = None,
    transform: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your own transform of a Pillow image, as the recipe."),
    ] = None,
    nth_loader: NthLoaderOption = None,
    validation: Annotated[
        bool, Option("--validation", help="Short for --recipe validation: a crop of the centre.")
    ] = False,
    length: Annotated[
        int | None,
        Option(min=8, max=1 << 20, metavar="N", help="Tokens in a sequence. By default 2048."),
    ] = None,
    tokenizer: Annotated[
        str | None,
        Option(metavar="NAME", help="DATA is text: a Hugging Face tokenizer's name or path."),
    ] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The column of text or tokens. By default, text.")
    ] = None,
    dtype: Annotated[
        Literal["uint16", "uint32"] | None, Option(help="The tokens in a .bin with no .idx.")
    ] = None,
    frames: Annotated[
        int | None,
        Option(min=1, max=256, metavar="N", help="DATA is video: a clip's frames. By default 16."),
    ] = None,
    stride: Annotated[
        int | None,
        Option(min=1, max=32, metavar="N", help="The step between those frames. By default 4."),
    ] = None,
    sample_rate: Annotated[
        int | None,
        Option(min=8000, max=192_000, metavar="HZ", help="DATA is speech. By default 16000."),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_BATCH_SIZE,
            metavar="N",
            help="For the ranking. By default 64; 4 for COCO, 8 for video, 32 for tokens and on "
            "average for speech, 512 for a table.",
        ),
    ] = None,
    batch_sizes: Annotated[
        str | None, Option(metavar="A,B|none", help="Others to chart. By default, the paper's.")
    ] = None,
    cold: Annotated[bool, Option("--cold", help="Also rank with an empty page cache.")] = False,
    where: Annotated[
        list[str] | None, Option(metavar="label=A,B", help="Also rank when only these are loaded.")
    ] = None,
    ranks: Annotated[
        int, Option(min=1, max=64, metavar="N", help="Also rank data-parallel, on N processes.")
    ] = 1,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Also grade each shuffle, on class-sorted data.")
    ] = False,
    features: Annotated[
        bool, Option("--features", help="Also try boxes, resuming and a bad file on each loader.")
    ] = False,
    preset: Annotated[
        Literal["paper"] | None, Option(help="Also run the benchmark paper's whole protocol.")
    ] = None,
    remote: Annotated[bool, Option("--remote", help="Also time whole epochs from S3.")] = False,
    latency: Annotated[
        str | None, Option(metavar="A,B", help="Round trips for --remote. By default 30ms.")
    ] = None,
    bandwidth: Annotated[
        str | None, Option(metavar="A,B", help="Limits for --remote, such as 50MB/s or none.")
    ] = None,
    bucket: Annotated[
        str | None,
        Option(metavar="s3://B/PREFIX", help="Upload there for --remote, and remove it after."),
    ] = None,
    epochs: Annotated[int, Option(min=1, max=2, metavar="1|2", help="Epochs in a remote run.")] = 2,
    skip_bad: Annotated[
        bool, Option("--skip-bad", help="Leave out files that cannot be decoded, up to 5%.")
    ] = False,
    timeout: Annotated[str, Option(metavar="TIME", help="When a run counts as hung.")] = "120s",
    fresh: Annotated[
        bool, Option("--fresh", help="Do not resume an interrupted benchmark.")
    ] = False,
    json: JsonPath = None,
    html: HtmlPath = None,
    *,
    source_options: Any,
) -> None:
    """Rank loaders on a dataset, each verified and tuned."""
    from feedrate.bench.adapters import split_names
    from feedrate.bench.api import run_benchmark
    from feedrate.bench.result import Benchmark
    from feedrate.bench.runner.plan import BenchOptions
    from feedrate.bench.views.benchmark import show_benchmark
    from feedrate.bench.workloads.base import WorkloadRequest
    from feedrate.measure.targets import input_files
    from feedrate.report.json_format import to_json
    from feedrate.report.progress import Progress
    from feedrate.system.own_folder import write_atomically

    if step and model:
        raise InputError("--step and --model are both consumers. Give one of them.")
    target = words if words and _is_own_code(words) else None
    data = words[0] if words and not target else None
    if data is not None and not data.strip():
        raise InputError("DATA is empty. Give a path, or leave it out for generated noise.")
    if target and transform:
        raise InputError("--transform is for a folder of images. Your dataset has its own.")
    if nth_loader and not target:
        raise InputError("--nth-loader is for a command: feedrate bench -- python train.py")
    own_files = input_files(own) if (own := target or (transform and [transform])) else ()
    check_writable(json, html, inputs=(data, *own_files))
    is_remote = remote or latency or bandwidth or bucket
    of_images = {"size": size, "recipe": recipe, "validation": validation}
    of_tokens = {"length": length, "tokenizer": tokenizer, "column": column, "dtype": dtype}
    of_media = {"frames": frames, "stride": stride, "sample_rate": sample_rate}
    workload_options = given(source_options | of_images | of_tokens | of_media)
    options = BenchOptions(
        workload=WorkloadRequest(data, _samples(samples), batch_size, workload_options, skip_bad),
        loaders=split_names(loaders or []),
        batch_sizes=_batch_sizes(batch_sizes),
        step_seconds=parse_seconds(step, "--step", allow_zero=True) if step else None,
        model=model,
        runs=runs,
        budget_seconds=parse_seconds(budget, "--budget") if budget else None,
        run_seconds=parse_seconds(run_time, "--run-time"),
        timeout_seconds=parse_seconds(timeout, "--timeout"),
        install=install,
        cold=cold,
        fresh=fresh,
        links=_links(latency, bandwidth, bucket) if is_remote else (),
        bucket=bucket,
        epochs=epochs,
        where=_labels(where),
        ranks=ranks,
        shuffle=shuffle,
        features=features,
        paper=preset == "paper",
    )

    def save_so_far(so_far: Benchmark) -> None:
        if json and (so_far.complete or json.is_file() or not json.exists()):
            write_atomically(json, to_json(so_far))

    try:
        with _own_code(options, target, transform, nth_loader) as options, Progress() as progress:
            benchmark = run_benchmark(options, progress.update, save_so_far)
    except KeyboardInterrupt:
        print("Interrupted." + " The same command goes on from here." * (not own), file=sys.stderr)
        raise typer.Exit(130) from None
    if benchmark is None:
        return
    show(show_benchmark(benchmark))
    save(benchmark, None, html)
    # A peer that nobody named, and that is merely not installed, is no failure.
    failures = {"wrong", "failed"} | ({"unavailable"} if loaders or install else set())
    failed = any(each.status in failures for each in benchmark.results)
    if failed or not benchmark.recommended or any(cell.reason for cell in benchmark.cells):
        raise typer.Exit(1)


def _is_own_code(words: list[str]) -> bool:
    """Tell a target or a command from `DATA`. A file that exists is data, whatever its name."""
    from feedrate.storage.location import is_url

    first = words[0]
    if is_url(first) or (os.path.exists(first) and not first.endswith(".py")):
        if "--" in sys.argv and shutil.which(first):
            return True
        if words[1:]:
            raise InputError(f"bench takes one DATA, and {words[1]!r} is a second.")
        return False
    return len(words) > 1 or ":" in first or first.endswith(".py") or "--" in sys.argv


def _own_code(
    options: "BenchOptions", target: list[str] | None, transform: str | None, nth: int | None
) -> "contextlib.AbstractContextManager[BenchOptions]":
    from feedrate.bench.own_code import on_own_loader, on_own_transform
    from feedrate.measure.targets import with_loader
    from feedrate.measure.targets.named import NamedTarget, load_transform

    if target:
        named, size = NamedTarget.parse(target), options.workload.batch_size
        take = partial(with_loader, target, batch_size=size, nth_loader=nth)
        return on_own_loader(options, take, named.where if named else None)
    if transform is None:
        return contextlib.nullcontext(options)
    if (named := NamedTarget.parse([transform])) is None:
        raise InputError(f"--transform {transform} names no object. Write it as file.py:name.")
    return on_own_transform(options, partial(load_transform, named), named.where)


def _links(latency: str | None, bandwidth: str | None, bucket: str | None) -> "tuple[Link, ...]":
    from feedrate.bench.result import Link

    texts = (latency or ("0" if bucket else "30ms")).split(",")
    delays = [parse_seconds(text, "--latency", allow_zero=True) for text in texts]
    if max(delays) > MAX_LATENCY_SECONDS:
        raise InputError(f"--latency may be {MAX_LATENCY_SECONDS} s at most. Give a unit: 30ms.")
    texts = [text.strip().removesuffix("/s") for text in (bandwidth or "none").split(",")]
    rates = [None if text == "none" else parse_bytes(text, "--bandwidth") for text in texts]
    return tuple(dict.fromkeys(Link(delay, rate) for rate in rates for delay in delays))


def _labels(where: list[str] | None) -> tuple[str, ...]:
    wanted = parse_where(where)
    if other := [name for name in wanted if name.lower() != "label"]:
        raise InputError(f"--where takes label=A,B, as other libraries store no {other[0]!r}.")
    return tuple(label for labels in wanted.values() for label in labels)


def _samples(text: str | None) -> float | None:
    if text is None or text.lower() == "all":
        return None if text is None else math.inf
    return parse_count(text.replace(",", ""), "--samples", MAX_SAMPLES, "`all`")


def _batch_sizes(text: str | None) -> tuple[int, ...] | None:
    if text is None or text.lower() == "none":
        return None if text is None else ()
    return parse_counts(text, "--batch-sizes", MAX_BATCH_SIZE, "`none`")
