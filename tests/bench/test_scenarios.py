"""Filtering, ranks, shuffling, features and the paper's protocol, with real processes."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from feedrate.bench.runner.adapter_info import describe
from feedrate.bench.runner.plan import BenchOptions
from feedrate.bench.scenarios.planning import make_plan
from feedrate.bench.workloads.base import WorkloadRequest
from feedrate.cli.source_options import parse_where
from feedrate.system.processes import process_tree
from support import COMMAND, QUICK, alive, feedrate, linux_only, wait_for, write_classes, write_coco

OWN = Path(__file__).with_name("own_adapters.py")


def arguments(tmp_path, loaders, *more):
    names = ",".join(name if name.islower() else f"{OWN}:{name}" for name in loaders.split())
    common = [*QUICK, "--samples", 400, "--runs", 1, "--json", tmp_path / "out.json"]
    return ["bench", "--loaders", names, *map(str, [*common, *more])]


def saved(tmp_path):
    record = json.loads((tmp_path / "out.json").read_text())
    return record, {(each["loader"], each["scenario"]): each for each in record["results"]}


def epoch_size(result):
    timing = result["runs"][0]["timing"]
    return sum(timing["batch_sizes"][: timing["epoch_ends"][0]])


@pytest.mark.slow
def test_a_filter_and_ranks_are_verified_alone_and_together(tmp_path):
    options = ["--where", "label=0, 13,7,2", "--ranks", 2, "--html", tmp_path / "out.html"]
    done = feedrate(*arguments(tmp_path, "Sharing FalseClaims", *options))
    _, results = saved(tmp_path)
    scenarios = ("filtered", "ranks", "filtered-ranks")
    assert [epoch_size(results["Sharing", each]) for each in scenarios] == [80, 400, 80]
    codes = [{f["code"] for f in results["FalseClaims", each]["faults"]} for each in scenarios]
    assert codes == [{"filter"}, {"duplicates"}, {"duplicates", "filter"}]
    assert done.returncode == 1

    filtered = results["Sharing", "filtered"]
    timing = filtered["runs"][0]["timing"]
    assert filtered["where"] == ["0", "2", "7", "13"]
    assert filtered["samples_per_second"] == pytest.approx(80 / timing["arrivals"][4])
    assert set(results["Sharing", "ranks"]["runs"][0]["timing"]["batch_sizes"]) == {32, 16}
    assert "scaling" in done.stdout
    assert 'id="ranking-filtered-ranks"' in (tmp_path / "out.html").read_text()


@pytest.mark.slow
@pytest.mark.thorough
def test_uneven_ranks_are_wrong_and_a_model_trains_on_the_rest(tmp_path):
    options = ["--ranks", 2, "--model", "resnet18", "--samples", 96]
    feedrate(*arguments(tmp_path, "Uneven Evened", *options))
    _, results = saved(tmp_path)
    assert [fault["code"] for fault in results["Uneven", "ranks"]["faults"]] == ["uneven-ranks"]
    assert results["Evened", "ranks"]["runs"][0]["timing"]["utilisation"] is not None


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("disks", [pytest.param("shared", marks=pytest.mark.thorough), "apart"])
def test_two_nodes_under_the_users_torchrun(tmp_path, monkeypatch, cache, disks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes, per_node = [], 1 if disks == "shared" else 2
    for node in range(2):
        monkeypatch.setenv("FEEDRATE_CACHE_DIR", str(cache / str(node * (disks == "apart"))))
        launch = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={per_node}"]
        launch += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "feedrate"]
        command += arguments(tmp_path, "Sharing")
        nodes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    try:
        printed = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], printed
    assert (printed[0].count(f"On {2 * per_node} ranks"), printed[1]) == (1, "")
    assert epoch_size(saved(tmp_path)[1]["Sharing", "ranks"]) == 400


@linux_only
@pytest.mark.slow
def test_no_rank_outlives_a_killed_benchmark(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCK", str(tmp_path / "stuck"))
    with subprocess.Popen([*COMMAND, *arguments(tmp_path, "StuckRank", "--ranks", 2)]) as bench:
        wait_for((tmp_path / "stuck").exists)
        started = process_tree(bench.pid)
        bench.kill()
    assert len(started) >= 4
    wait_for(lambda: not alive(started), 10)


def test_a_filter_that_keeps_too_little_is_not_split_between_ranks():
    request = WorkloadRequest(samples=200, batch_size=16, options={"size": 32})
    plan = make_plan(BenchOptions(request, where=("0", "13"), ranks=2))
    assert plan.scenarios == ["local", "filtered", "ranks"]
    assert "keeps 20 samples" in plan.notices[-1].message


def test_where_is_read_alike_in_every_command():
    found = parse_where(['label="tench, Tinca tinca", cat', " label = dog,", "split=val"])
    assert found == {"label": ["tench, Tinca tinca", "cat", "dog"], "split": ["val"]}


@pytest.mark.slow
def test_a_resumed_benchmark_retries_only_the_scenario_that_failed(tmp_path):
    command = arguments(tmp_path, "DyingRank", "--ranks", 2, "--runs", 3)
    with subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True) as first:
        assert any("run 3 of 3" in line for line in first.stderr)
        first.kill()
    before = saved(tmp_path)[1]["DyingRank", "local"]["runs"]
    done = feedrate(*command)
    _, results = saved(tmp_path)
    assert ("ranks: verifying" in done.stderr, "run 1 of" in done.stderr) == (True, False)
    assert results["DyingRank", "local"]["runs"][:2] == before[:2]
    assert "on rank 1: ValueError: no data here" in results["DyingRank", "ranks"]["reason"]


def test_a_scenario_is_unsupported_unless_the_adapter_claims_it():
    plain = describe(f"{OWN}:Plain")
    assert [
        bool(plain.why_unsupported(name)) for name in ("local", "filtered", "ranks", "remote")
    ] == [
        False,
        True,
        True,
        True,
    ]


@pytest.mark.slow
def test_shuffles_are_graded_and_features_are_tried(tmp_path):
    done = feedrate(*arguments(tmp_path, "Sharing Buffered", "--shuffle", "--features"))
    _, results = saved(tmp_path)
    full, poor = (results[name, "shuffle"]["shuffle"] for name in ("Sharing", "Buffered"))
    assert full["label_mixing"] > 0.95 > 0.6 > poor["label_mixing"]
    assert poor["overlap"] > 3 * full["overlap"]
    assert [
        tuple(results[name, "local"]["features"].values()) for name in ("Sharing", "Buffered")
    ] == [
        ("yes", "exact", "raises loading"),
        ("no", "repeats samples", "skips it"),
    ]
    assert "lines of" in done.stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_the_papers_protocol_runs_whole_and_resumes(tmp_path):
    command = arguments(tmp_path, "Sharing", "--preset", "paper", "--samples", 640)
    with subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True) as first:
        lines = iter(first.stderr)
        assert any("will take roughly" in line for line in lines)
        assert any("grid, batches of 128" in line for line in lines)
        first.kill()
    before = saved(tmp_path)[0]["cells"]
    done = feedrate(*command)
    record, results = saved(tmp_path)
    assert done.returncode == 0, done.stdout
    assert len(before) >= 2
    assert record["cells"][: len(before)] == before
    grid = [cell for cell in record["cells"] if cell["experiment"] == "grid"]
    assert [(cell["scenario"], cell["batch_size"]) for cell in grid] == [
        (mode, size) for mode in ("local", "ranks", "filtered") for size in (16, 64, 128)
    ]
    assert {len(cell["timing"]["arrivals"]) for cell in grid} == {10}
    alone, trained = (cell["timing"] for cell in record["cells"][len(grid) :])
    assert (alone["utilisation"], sum(trained["batch_sizes"])) == (None, 640)
    assert results["Sharing", "filtered"]["where"] == ["0", "13"]
    assert results["Sharing", "remote"]["status"] == "unsupported"
    assert "mean of rates" in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["pets", "--where", "label=cow"], "there is no label 'cow'"),
        (["pets", "--where", "split=train"], "--where takes label=A,B"),
        (["pets/cat", "--where", "label=cat"], "these samples have none"),
        (["pets", "--where", "label"], "--where must be like"),
        (["pets", "--ranks", "4", "--samples", "100"], "less than two batches for each rank"),
        (["coco", "--shuffle"], "sorts samples by their class"),
    ],
)
def test_a_scenario_that_cannot_be_is_refused(tmp_path, options, message):
    write_classes(tmp_path / "pets")
    write_coco(tmp_path / "coco")
    done = feedrate("bench", *options, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
