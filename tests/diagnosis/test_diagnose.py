"""The planted costs are far apart, so that no test depends on the machine's speed."""

import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import feedrate
from feedrate.diagnosis import advice, verdict
from feedrate.diagnosis.breakdown import Breakdown
from feedrate.diagnosis.observation import (
    ConsumerTotals,
    LoaderFacts,
    Observation,
    ProfiledBatches,
    WorkerTotals,
)
from feedrate.diagnosis.page_cache import time_cold_and_warm
from feedrate.diagnosis.remedies import load_kernels
from feedrate.diagnosis.stages import Site, site_of
from feedrate.errors import InputError, RunError
from feedrate.loader.controller import ResourceBudget
from feedrate.measure.costs import CostTotals
from feedrate.media import jit
from feedrate.system.cgroup import Limit
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_forked
from feedrate.system.machine import describe_machine
from planted import ByHand, Made, OneShard, make_files, pipelines
from support import feedrate as command
from support import linux_only, torchrun, write_classes


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    make_files(folder := tmp_path_factory.mktemp("planted"))
    return {each.name: each for each in pipelines(folder)}


def late(index):
    time.sleep(0.004)
    return index


@pytest.mark.parametrize(
    ("name", "part", "line"),
    [
        ("files by hand, slow disk", None, "time.sleep"),
        ("a remote stream", None, "time.sleep"),
        ("large JPEGs", "PIL", None),
        ("PNGs in ImageDataset", "PIL", None),
        ("JSON records", "json", "json.loads"),
        ("ColorJitter", "ColorJitter", None),
        ("a filter of one's own", "Mosaic", "MedianFilter"),
        ("spectrograms", None, None),
        ("a quadratic collate", None, "distances ="),
        ("many small tensors", None, None),
        ("a slow sampler", "the sampler", None),
        ("slow workers, short epochs", None, None),
        ("tokenising", None, None),
    ],
)
def test_a_planted_bottleneck_is_named(planted, name, part, line):
    watched = feedrate.watch(planted[name].build())
    batches = {"slow workers, short epochs": 20, "many small tensors": 40}.get(name, 12)
    for _, _ in zip(range(batches), watched, strict=False):
        pass
    found = watched.diagnosis()
    assert found.bottleneck == planted[name].bottleneck
    assert part is None or found.parts[0].name == part
    assert line is None or line in found.lines[0].name


def test_without_a_gil_loading_counts_in_full_but_has_no_stage(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    watched = feedrate.watch(data.DataLoader(Made(late, 24), 4))
    list(watched)
    found = watched.diagnosis()
    assert found.bottleneck == "other"
    assert found.stages[0].seconds > 0.002


@pytest.mark.usefixtures("quick_trials")
def test_advice_is_measured_and_the_caller_is_left_alone():
    loader = data.DataLoader(Made(late), 4, shuffle=True, generator=torch.Generator())
    before = torch.get_rng_state(), loader.generator.get_state()
    found = feedrate.diagnose(loader, step="2ms", budget=99, progress=False)
    assert all(map(torch.equal, before, (torch.get_rng_state(), loader.generator.get_state())))
    assert (found.bottleneck, loader.num_workers) == ("read", 0)
    assert found.ceiling == pytest.approx(1 / (1 - found.wait_share))
    assert any(a.basis == "measured" and a.change.startswith("num_workers=") for a in found.advice)
    assert "Most goes to reading" in repr(found)
    for each in (each for each in found.advice if each.basis == "measured"):
        assert each.interval[0] < each.gain < each.interval[1]
        assert re.search(rf"\([\d.]+ to [\d.]+, measured in {each.rounds} round", repr(found))


def test_a_fine_loader_gets_one_line_and_an_own_step_runs_here():
    steps = []
    found = feedrate.diagnose(
        data.DataLoader(range(999)), step=lambda b: steps.append(time.sleep(0.1)), budget=8
    )
    assert steps
    assert (found.bottleneck, found.advice, found.stages) == ("none", (), ())
    assert repr(found).startswith("The loader is fine")
    assert "\n" not in repr(found)


def test_mistakes_and_failures_are_told():
    with pytest.raises(InputError, match="cannot diagnose a list"):
        feedrate.diagnose([1])
    with pytest.raises(InputError, match="at least 2 s"):
        feedrate.diagnose(data.DataLoader([1]), budget=0.1)
    with pytest.raises(RunError, match=r"ZeroDivisionError.*test_diagnose.py.*feedrate check"):
        feedrate.diagnose(data.DataLoader(Made(lambda index: 1 / index)))
    with pytest.raises(RunError, match="Raise the budget"):
        feedrate.diagnose(data.DataLoader(Made(lambda _: time.sleep(600))), budget=2)


def observed(cpus, workers, cpu=0.0, wait=0.0, step=0.01, **setup):
    """A run of 1,000 batches on a machine that we do not have."""
    site = Site("decode" if cpu else "read", "", "")
    costs = CostTotals(loads=10, load_seconds=10 * (cpu + wait), cpu_seconds=10 * cpu)
    tally = ProfiledBatches(costs, 320, {(site, bool(wait)): 9})
    period = max(step, (cpu + wait) / workers) if workers else step + cpu + wait
    totals = ConsumerTotals(1, 1000, 1000, 1000 * (period - step), 1000 * step)
    seen = Observation(
        LoaderFacts("x", workers, 32, 1000, **setup), totals=totals, work=WorkerTotals(later=tally)
    )
    machine = replace(describe_machine(), cpu_limits=(Limit("host", cpus),))
    return seen, verdict.diagnose_observation(seen, machine)


@pytest.mark.parametrize(
    ("run", "gains"),
    [
        ({"cpus": 16, "workers": 2, "cpu": 0.06}, {"num_workers=7": 3}),
        ({"cpus": 4, "workers": 2, "cpu": 0.2}, {"num_workers=4": 2}),
        (  # Starting that many takes 8% of an epoch.
            {"cpus": 2, "workers": 2, "wait": 0.2},
            {"num_workers=22": 9.3, "num_workers=22, persistent_workers=True": 10},
        ),
        ({"cpus": 16, "workers": 0, "wait": 0.2, "is_stream": True}, {}),
        ({"cpus": 2, "workers": 2, "cpu": 0.2}, {}),
    ],
)
def test_the_model_advises_the_workers_that_would_help(run, gains):
    seen, found = observed(**run)
    changes = [each.advice() for each in advice.changes(Breakdown.of(seen), found)]
    assert {each.change: each.gain for each in changes} == pytest.approx(gains, rel=0.05)
    assert found.cores_needed == (pytest.approx(run["cpu"] / 0.01) if "cpu" in run else None)
    assert found.advice[0].gain == pytest.approx(found.ceiling)


def test_a_node_with_too_few_cpus_is_told_what_other_machines_must_add():
    seen, _ = observed(cpus=4, workers=4, cpu=0.2)
    seen.work.later.costs.largest_bytes = 40_000_000
    machine = replace(describe_machine(), cpu_limits=(Limit("host", 4),))
    found = verdict.diagnose_observation(seen, machine)
    # Of 100 batches a second, the four CPUs here make 20.
    assert found.remote.cpus in (18, 19)
    assert found.remote.bytes_per_second == pytest.approx(80 * 40e6)
    assert "remote CPUs and 25.6 Gbit/s" in " ".join(str(found).split())
    assert observed(cpus=16, workers=2, cpu=0.06)[1].remote is None
    assert observed(cpus=2, workers=2, wait=0.2)[1].remote is None


@pytest.mark.slow
@pytest.mark.usefixtures("quick_trials")
def test_fused_images_count_as_uint8_and_a_ray_loader_is_measured_here(tmp_path, monkeypatch):
    monkeypatch.setattr("feedrate.diagnosis.diagnose._MOST_ROUNDS", 1)
    steps = [v2.RandomResizedCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    images = feedrate.ImageDataset(write_classes(tmp_path, each=64), v2.Compose(steps))
    loader = feedrate.DataLoader(images, 64, num_workers=500, worker_method="ray")
    found = feedrate.diagnose(loader, step="0.1ms", budget=99, progress=False)
    sent = found.remote.bytes_per_second * found.step_seconds
    assert 0.5 < sent / (64 * 3 * 224 * 224) < 1.01
    assert "on-ray" in [each.code for each in found.notices]


@pytest.mark.parametrize(("cpus", "cpu", "wait"), [(16, 0.06, 0), (4, 0.2, 0), (8, 0.02, 0.1)])
def test_the_advice_is_what_auto_would_choose(cpus, cpu, wait):
    seen, found = observed(cpus, 2, cpu, wait)
    totals = replace(seen.work.later.costs, steps=10, step_seconds=0.1)
    auto = ResourceBudget(cpus, handover_seconds=0).useful_workers(totals)
    assert advice.changes(Breakdown.of(seen), found)[0].settings == {"num_workers": auto}


@pytest.mark.parametrize(("startup", "advised"), [(20, [{"persistent_workers": True}]), (0.1, [])])
def test_auto_is_advised_persistence_alone_and_only_if_workers_start_slowly(startup, advised):
    seen, found = observed(cpus=16, workers=2, cpu=0.06, is_auto=True)
    # The loader is also slower than the model explains, which persistence would not mend.
    found = replace(found, batches_per_second=1 / (0.04 + startup / 1000))
    breakdown = Breakdown.of(seen)
    changes = advice.changes(
        replace(breakdown, costs=replace(breakdown.costs, start_wait=startup)), found
    )
    assert [each.settings for each in changes] == advised


def short_epochs(load, unexplained=0.0):
    """Three epochs of five batches, in which two workers are late only with the first."""
    seen, found = observed(8, 2, wait=load, step=0.8, persistent=True)
    first = 3 * load
    totals = ConsumerTotals(3, 15, 15, first + unexplained, 12, 0, first, load)
    seen = replace(seen, loader=replace(seen.loader, epoch_batches=5), totals=totals)
    return verdict.diagnose_observation(seen, found.machine)


def test_the_wait_for_an_epochs_first_batch_is_named_and_no_gain_is_promised():
    found = short_epochs(0.64)
    assert (found.bottleneck, found.advice) == ("first-batch", ())
    assert "first batch of each epoch takes 640 ms" in repr(found)


def test_waiting_that_the_model_does_not_explain_is_no_gain():
    found = short_epochs(0.2, unexplained=10)
    assert found.wait_share > 0.4
    assert [each for each in found.advice if each.basis == "predicted"] == []


@pytest.mark.parametrize("run", [{"cpu": 0.06}, {"wait": 0.2}])
def test_a_prediction_lies_below_the_ceiling_and_its_interval_within_the_drift(run):
    found = observed(16, 2, **run)[1]
    for each in found.advice[1:]:
        assert 1 < each.interval[0] < each.gain < each.interval[1] < 1.15 * found.ceiling
        assert each.gain <= found.ceiling
    assert ("storage" in found.advice[-1].caveat) == ("wait" in run)


@pytest.mark.parametrize("reported", [0.4, 0], ids=["queued", "stolen"])
def test_a_crowded_cpu_is_not_slow_storage(reported):
    seen, found = observed(2, 0, cpu=0.01)
    profiled = seen.work.later
    profiled.costs = replace(profiled.costs, load_seconds=0.5, queued_seconds=reported)
    profiled.stack_samples = {(Site("decode", "", ""), False): 99, (Site("read", "", ""), True): 1}
    found = verdict.diagnose_observation(seen, found.machine)
    assert found.bottleneck == "decode"
    assert [notice.code for notice in found.notices] == ["crowded-cpu"]
    assert verdict.other_programs(found, 0.5) == []


@pytest.mark.parametrize(
    ("last", "slowest", "named"), [(0.006, 0, "transfer"), (0.2, 0, "decode"), (0.006, 2, "decode")]
)
def test_workers_that_are_never_late_are_not_blamed(last, slowest, named):
    seen, found = observed(2, 1, cpu=0.006, step=0.05)
    seen.totals.waited_seconds, seen.totals.receive_seconds, seen.work.starts = 6, 1.2, 1
    seen.work.tracks["worker 0"] = [("load", 0, 1), ("load", 1, 0.006), ("load", 2, last)]
    seen.work.note_sample("sample 7", slowest)
    assert verdict.diagnose_observation(seen, found.machine).bottleneck == named


def test_other_programs_are_named_even_if_no_batch_queued():
    found = observed(2, 0, cpu=0.01)[1]
    assert [len(verdict.other_programs(found, load)) for load in (0.05, 0.5)] == [0, 1]


@pytest.mark.parametrize("kind", [data.DataLoader, feedrate.DataLoader])
def test_workers_that_get_nothing_of_a_stream_are_named(kind):
    watched = feedrate.watch(kind(OneShard(), 8, num_workers=3))
    batches = iter(watched)
    for _ in range(8):
        next(batches)
    found = watched.diagnosis()
    assert found.idle_workers == 2
    assert "2 of its 3 workers got no samples" in repr(found)


@pytest.mark.parametrize(
    ("name", "suggested"),
    [("large JPEGs", "ImageDataset"), ("large JPEGs by hand", "fuse(transform)(path)")]
    + [(name, None) for name in ("a filter of one's own", "PNGs in ImageDataset", "JSON records")],
)
def test_the_fused_path_is_suggested_where_it_would_help(planted, name, suggested):
    watched = feedrate.watch(planted[name].build())
    list(islice(watched, 4))
    remedies = [each.remedy for each in watched.diagnosis().notices if each.code == "fuse"]
    assert [suggested in each for each in remedies] == [True] * bool(suggested)


def test_a_kernel_belongs_to_the_stage_of_its_caller():
    def frame(module):
        code = jit.Kernel.__call__.__code__
        return SimpleNamespace(f_code=code, f_globals={"__name__": module}, f_lineno=1)

    frames = [frame("feedrate.media.image.jpeg.decoder"), frame(jit.__name__)]
    assert site_of(frames, waiting=False, in_worker=True).stage == "decode"


def test_a_verdict_counts_tokens_and_padding(planted):
    watched = feedrate.watch(planted["tokenising"].build())
    next(iter(watched))
    contents = watched.diagnosis().contents
    assert (contents.tokens, contents.padded_values) == (sum(range(16, 32)), 16 * 31)
    assert "tokens/s" in repr(watched.diagnosis())


@pytest.mark.slow
@pytest.mark.parametrize("where", ["dataset", "collate"])
def test_a_real_tokenizer_is_named(where, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    tokenizers, text = pytest.importorskip("tokenizers"), "the cat sat on the mat " * 1000
    tok = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1}, "?"))
    tok.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    loader = data.DataLoader(Made(lambda _: len(tok.encode(text)), 64), 8)
    if where == "collate":
        wrapped = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=tok)
        loader = data.DataLoader([text] * 64, 8, collate_fn=wrapped)
    list(watched := feedrate.watch(loader))
    assert watched.diagnosis().bottleneck == "tokenize"


def test_the_kernels_of_an_image_folder_are_loaded_before_its_remedy(tmp_path, monkeypatch):
    loaded, steps = [], v2.Resize((8, 8))
    monkeypatch.setattr(jit, "load", lambda *kernels: loaded.extend(kernels))
    load_kernels(data.DataLoader(ImageFolder(write_classes(tmp_path), steps)))
    early = set(loaded)
    feedrate.ImageDataset(tmp_path, steps)
    assert early
    assert early == set(loaded)


@pytest.mark.usefixtures("quick_trials")
def test_compiling_the_kernels_leaves_the_budget_to_the_remedies(monkeypatch):
    late_by = [0]
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + late_by[0])
    monkeypatch.setattr("feedrate.measure.session.time", clock)
    monkeypatch.setattr(
        "feedrate.diagnosis.diagnose.load_kernels", lambda _: late_by.insert(0, 600) or late_by[0]
    )
    found = feedrate.diagnose(data.DataLoader(Made(late), 4), step="2ms", budget=99, progress=False)
    assert late_by[0]
    assert any(each.basis == "measured" for each in found.advice)


@linux_only
def test_cold_is_reported_only_when_the_disk_was_read(tmp_path, planted):
    paths = planted["large JPEGs by hand"].build().dataset.paths[:1]

    def caching(dataset):
        return run_forked(lambda: time_cold_and_warm(data.DataLoader(dataset), 1), JobLimits(60))

    assert (caching(Made(int)).code, caching(Made(int)).value) == (None, None)
    if "tmpfs" not in subprocess.check_output(["stat", "-f", paths[0]], text=True):
        assert min(caching(ByHand(paths, 0)).value.values()) > 0


SLOW_RANK = """
import os, sys, time, torch, feedrate
from feedrate.report.json_format import to_json
torch.distributed.init_process_group("gloo")
rank = int(os.environ["RANK"])

class Slow(torch.utils.data.Dataset):
    def __len__(self): return 5000
    def __getitem__(self, index):
        time.sleep(0.001 + 0.01 * rank)
        return 1.0

loader = torch.utils.data.DataLoader(Slow(), 4)
found = feedrate.diagnose(loader, step=torch.distributed.all_reduce, budget=8)
open(f"{sys.argv[1]}/{rank}.json", "w").write(to_json(found))
"""


@linux_only
@pytest.mark.slow
def test_a_slow_rank_is_named_while_the_step_all_reduces(tmp_path):
    (tmp_path / "ranks.py").write_text(SLOW_RANK)
    subprocess.run([*torchrun(2), tmp_path / "ranks.py", tmp_path], check=True, timeout=200)
    found = json.loads((tmp_path / "0.json").read_text())
    assert found["bottleneck"] == "read"
    assert found["notices"][0]["message"].startswith("Rank 1 takes")


def test_the_command_saves_json_a_page_and_a_trace(tmp_path):
    (tmp_path / "a.py").write_text(
        "import time\n"
        "class Slow:\n"
        "    def __len__(self): return 9999\n"
        "    def __getitem__(self, i): return time.sleep(0.001) or i  # <b>\x1b[31m\n"
    )
    outputs = [
        part for name in ("json", "html", "trace") for part in (f"--{name}", tmp_path / name)
    ]
    done = command("diagnose", f"{tmp_path}/a.py:Slow", "--budget", 5, "--batch-size", 8, *outputs)
    assert done.stdout.startswith("With no step"), done.stderr
    assert "# <b>\\x1b[31m" in done.stdout
    found = json.loads((tmp_path / "json").read_text())
    assert (found["bottleneck"], found["wait_share"]) == ("read", None)
    assert "# &lt;b&gt;" in (tmp_path / "html").read_text()
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"]
