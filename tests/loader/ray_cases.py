"""Workers on real Ray nodes. `test_ray.py` runs this file, in a namespace that has no network.

One cluster serves all: the trainer's node has one CPU, and another node has two. That one sees an
empty folder in place of `hidden`.
"""

import gc
import importlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import ray
import torch
from torchvision.transforms import v2

import feedrate
import ray_nodes
import support
from feedrate.errors import RunError
from feedrate.loader.workers.ray import actors
from feedrate.loader.workers.ray.actors import actor_pool
from feedrate.loader.workers.ray.shipment import Shipment
from feedrate.loader.workers.ray.worker import RayWorker
from layouts import write
from loading import Noisy, Of, Stream, plain, seed_all
from support import alive, wait_for, write_classes
from workers import WorkerConformance, worker_spec

thorough = pytest.mark.thorough
STEPS = [v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), v2.ToImage()]
STEPS += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.2] * 3)]


@pytest.fixture(autouse=True)
def nothing_is_left():
    """In place of conftest's, which would count the nodes."""


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def nodes(hidden):
    nodes = ray_nodes.Nodes(1, hidden)
    nodes.add(2)
    actor_pool()
    nodes.await_cpus(3)
    return nodes


@pytest.fixture(scope="module")
def keeper(nodes):
    return actor_pool().new_claim()


@pytest.fixture
def held(keeper):
    """Keeps three actors from one test to the next, since each takes seconds to start."""
    wait_for(lambda: keeper.want(3, 1) or keeper.status().cpus >= 3, 240)
    return keeper


@pytest.fixture
def released(keeper):
    keeper.close()
    gc.collect()
    wait_for(lambda: ray.available_resources().get("CPU") == 3)
    yield
    keeper.pool.claims.add(keeper)


def on_ray(dataset, batch_size=4, workers=3, **options):
    seed_all(0)
    return feedrate.DataLoader(
        dataset, batch_size, num_workers=workers, worker_method="ray", **options
    )


def local(dataset, batch_size=4, **options):
    seed_all(0)
    return feedrate.DataLoader(dataset, batch_size, num_workers="auto", **options)


def epochs(loader, count=2):
    return [plain(list(loader)) for _ in range(count)]


def place(_):
    return ray.get_runtime_context().get_node_id(), os.getppid(), os.getpid()


def slowly(make, seconds=0.02):
    return lambda index: time.sleep(seconds) or make(index)


def from_all_workers(make, **options):
    """Load until each of three workers has given a sample, and return the latest of each."""
    latest = {}
    for pid, sample in on_ray(
        Of(5000, slowly(lambda at: (os.getpid(), make(at)))), None, **options
    ):
        latest[pid] = sample
        if len(latest) == 3:
            return list(latest.values())
    pytest.fail("some worker gave nothing")


def python(script, **environ):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, env=os.environ | environ, **pipes)


class TestRay(WorkerConformance):
    @pytest.fixture
    def start(self, held):
        return lambda spec: RayWorker(
            worker_spec(), held, Shipment(spec, held.pool.put), expands=True
        )


def test_it_gives_the_batches_of_local_auto_and_resumes_either_way(held):
    dataset = Noisy(48, 0.002)
    expected = epochs(local(dataset, shuffle=True))
    state = random.getstate(), torch.get_rng_state().tolist()
    for workers in (3, "auto"):
        assert epochs(on_ray(dataset, workers=workers, shuffle=True)) == expected
        assert (random.getstate(), torch.get_rng_state().tolist()) == state
    for first, second in ((on_ray, local), (local, on_ray)):
        loader = first(dataset, shuffle=True)
        begun = plain(list(itertools.islice(loader, 5)))[1]
        resumed = second(dataset, shuffle=True)
        resumed.load_state_dict(loader.state_dict())
        rest, later = epochs(resumed)
        assert [(list, begun + rest[1]), later] == expected


def test_workers_run_on_all_nodes_and_one_alone_stays_near(held):
    here = ray.get_runtime_context().get_node_id()
    places = from_all_workers(place)
    assert sorted(Counter(node == here for node, _, _ in places).items()) == [(False, 2), (True, 1)]
    assert {node for node, _, _ in on_ray(Of(5, place), None, workers=1)} == {here}


def test_images_cross_as_uint8(held, tmp_path, monkeypatch):
    dataset = feedrate.ImageDataset(write_classes(tmp_path, each=12), v2.Compose(STEPS))
    expected, sizes, own = epochs(local(dataset, shuffle=True), 1), [], RayWorker._own
    monkeypatch.setattr(RayWorker, "_own", lambda *pair: sizes.append(len(pair[1])) or own(*pair))
    assert epochs(on_ray(dataset, shuffle=True), 1) == expected
    assert sizes == [4 * 3 * 64 * 64] * 6


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_file_that_a_node_lacks_is_an_error_that_names_both(held, hidden, on_error):
    (file := hidden / "a.txt").write_text("a")
    with pytest.raises((OSError, RunError), match=r"the Ray node .* cannot read '.*a.txt'"):
        from_all_workers(lambda _: file.read_text(), on_error=on_error)


def test_own_modules_are_sent_and_a_missing_library_is_named(held, hidden, monkeypatch):
    for folder, name in ((hidden, "own_module"), (hidden / "site-packages", "a_library")):
        write(folder, {f"{name}.py": "def name(_): return __name__"})
        monkeypatch.syspath_prepend(folder)
    own, library = map(importlib.import_module, ("own_module", "a_library"))
    assert from_all_workers(own.name) == ["own_module"] * 3
    with pytest.raises(RunError, match=r"the Ray node .* lacks the module 'a_library'"):
        from_all_workers(library.name)


def test_a_lack_of_cpus_is_an_error_that_counts_them(nodes):
    with pytest.raises(RunError, match="needs 4 CPUs, and the Ray cluster has 3"):
        next(iter(on_ray(Noisy(), workers=4)))


@pytest.mark.filterwarnings("ignore:.*It is replaced")
def test_a_sample_that_crashes_is_named(held):
    loader = on_ray(Of(8, lambda index: os._exit(3) if index == 6 else index))
    with pytest.raises(RunError, match=r"Ray node.* exit status 3, while loading sample 6"):
        list(loader)


def test_a_pack_is_written_on_the_nodes_and_holds_the_same(held, tmp_path):
    source = write_classes(tmp_path / "source", each=20, size=(160, 120))
    (source / "cat/7.jpg").write_bytes(b"no image")
    options = {"shard_size": "60kB", "on_error": "skip", "progress": False}
    here = feedrate.pack(source, tmp_path / "here", **options)
    there = feedrate.pack(source, tmp_path / "there", ray=True, **options)
    assert there.shards > 3
    assert (there.samples, there.size_bytes, there.skipped) == (39, here.size_bytes, here.skipped)
    assert not list(Path(there).glob(".*"))
    first, second = (list(feedrate.ImageDataset(each, v2.PILToTensor())) for each in (here, there))
    assert plain(first) == plain(second)


@thorough
@pytest.mark.parametrize("unshared", ["source", "destination"])
def test_packing_says_which_path_a_node_lacks_and_can_go_on_here(held, hidden, tmp_path, unshared):
    source, destination = (
        (hidden if name == unshared else tmp_path) / name for name in ("source", "destination")
    )
    write_classes(source, each=100)
    message = "cannot pack a file" if unshared == "source" else "cannot read .*destination"
    with pytest.raises((OSError, RunError), match=f"Ray node .*{message}"):
        feedrate.pack(source, destination, ray=True, shard_size="2kB", on_error="skip")
    assert not destination.exists()
    assert len(feedrate.ImageDataset(feedrate.pack(source, destination))) == 200


@thorough
def test_the_command_tokenises_on_the_cluster(released, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(10)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    text = write(tmp_path, {"a.txt": "".join(f"{at % 7} {at % 9}\n" for at in range(30_000))})
    options = ["--tokenizer", tmp_path / "words.json", "--end-token", 9]
    for name, more in (("here", []), ("there", ["--ray"])):
        done = support.feedrate("pack", text, tmp_path / name, *options, *more)
        assert done.returncode == 0, done.stderr
    files = [
        [each.read_bytes() for each in tmp_path.glob(f"{name}/*.bin")] for name in ("here", "there")
    ]
    assert files[0] == files[1] != []


@thorough
def test_streams_and_kept_workers_follow_the_dataset(held):
    assert epochs(on_ray(Stream([9]), workers="auto")) == epochs(local(Stream([9])))
    epoch = torch.zeros(()).share_memory_()
    loader = on_ray(Of(6, lambda _: (int(epoch), os.getpid())), None, 1, persistent_workers=True)
    first, second = list(loader), list(loader)
    epoch += 1
    assert first == second
    assert {value for value, _ in loader} == {1}


@thorough
def test_two_loaders_share_the_cpus(held):
    training, actors = iter(on_ray(Of(5000, slowly(place)), None)), set()
    while len(actors) < 3:
        actors.add(next(training)[1])
    assert {actor for _, actor, _ in from_all_workers(place)} == actors


@thorough
def test_credentials_reach_the_workers_and_none_of_rays_files(held, bucket, tmp_path):
    url = bucket.upload(write_classes(tmp_path, each=12))
    dataset = feedrate.ImageDataset(url, v2.Compose(STEPS))  # The nodes have no AWS variables.
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    batches = iter(on_ray(dataset))
    first = next(batches)
    parcel = ray.get(batches._lease._pool._launcher.shipment.parcel)
    assert secret not in parcel.pickled.tobytes()
    assert plain([first, *batches]) == plain(list(local(dataset)))
    logs = [path for path in Path(os.environ["RAY_TMPDIR"], "ray").rglob("*") if path.is_file()]
    assert logs
    assert not [path for path in logs if secret in path.read_bytes()]


@thorough
@pytest.mark.parametrize("lost", ["actor", "node"])
def test_a_lost_actor_or_node_changes_no_batch(nodes, held, lost):
    dataset = Noisy(240, 0.01)
    expected, batches = epochs(local(dataset, shuffle=True), 1), []
    loader = on_ray(dataset, shuffle=True)
    iterator = iter(loader)
    batches.append(next(iterator))
    wait_for(lambda: not iterator._lease._pool.status().is_starting)
    batches += itertools.islice(iterator, 20)
    if lost == "node":
        nodes.kill(nodes.running[1])
    else:
        ray.kill(held.pool.by_distance()[-1]._handle)
    with pytest.warns(RuntimeWarning, match="no batch is lost"):
        batches += iterator
    assert [plain(batches)] == expected
    assert loader.stats.replaced_workers == (2 if lost == "node" else 1)
    if lost == "node":
        wait_for(lambda: ray.cluster_resources()["CPU"] == 1)
        nodes.add(2)
        nodes.await_cpus(3)


@thorough
def test_auto_takes_cpus_as_the_step_needs_and_gives_them_back(released):
    def compute(_):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass
        return place(_)[0]

    loader = on_ray(Of(10**6, compute), None, "auto")
    batches = iter(loader)
    assert next(batches) == ray.get_runtime_context().get_node_id()
    wait_for(lambda: list(itertools.islice(batches, 20)) and loader.stats.workers == 3)
    wait_for(
        lambda: time.sleep(0.2) or (next(batches) and ray.available_resources().get("CPU") == 2)
    )
    assert loader.stats.workers == 1
    loader = batches = None
    wait_for(lambda: ray.available_resources().get("CPU") == 3, 20)


@thorough
def test_cpus_that_other_jobs_hold_are_a_quick_error(released):
    group = ray.util.placement_group([{"CPU": 1}] * 3)
    wait_for(lambda: not ray.available_resources().get("CPU"))
    with pytest.raises(RunError, match="has only 0 free of its 3"):
        next(iter(on_ray(Noisy(), workers="auto")))
    ray.util.remove_placement_group(group)


TRAINER = """
    import json, os, signal, time, feedrate

    class Places:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(0.01)
            return os.getpid(), os.getppid()

    signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"its own handler\\n"))
    before, seen = dict(os.environ), set()
    batches = iter(feedrate.DataLoader(Places(), None, num_workers={workers}, worker_method="ray"))
    while len(seen) < 2 * {workers}:
        seen.update(next(batches))
    assert os.environ == before
    print(json.dumps(list(seen)), flush=True)
    for _ in batches:
        pass
"""


@thorough
def test_no_actor_outlives_its_trainer(released):
    trainer = python(TRAINER.format(workers=2))
    processes = list(map(psutil.Process, json.loads(trainer.stdout.readline())))
    trainer.send_signal(signal.SIGTERM)
    assert trainer.stdout.readline() == "its own handler\n"
    trainer.kill()
    wait_for(lambda: not alive(processes) and ray.available_resources().get("CPU") == 3, 30)


@thorough
def test_a_node_with_another_version_is_an_error_that_names_both(released, monkeypatch):
    monkeypatch.setattr(actors, "package_versions", lambda: {"numpy": "0.1"})
    with pytest.raises(RunError, match=r"node 127\..* has numpy \d.*, and this process has 0\.1,"):
        next(iter(on_ray(Noisy(), workers=1)))


@thorough
def test_a_node_without_feedrate_is_an_error_that_says_so(released, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['feedrate'] = None")
    environ = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    trainer = python(f"    import ray; ray.init(runtime_env={environ})" + TRAINER.format(workers=1))
    assert "Install feedrate on every node" in trainer.communicate(None, 60)[0]


@thorough
def test_a_machine_that_is_no_node_is_told_to_join(nodes):
    # In a namespace of its own, the trainer sees none of the nodes' processes.
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c"]
    script = textwrap.dedent(TRAINER.format(workers=1))
    done = subprocess.run([*command, script], capture_output=True, text=True, timeout=60)
    assert "this machine is no node of the Ray cluster at 127.0.0.2:6379" in done.stderr


@thorough
def test_the_guides_script_runs(released, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/guides/ray.md").read_text()
    write_classes(tmp_path / "photos", each=80)
    monkeypatch.chdir(tmp_path)
    trainer = python(guide.partition('title="train_on_ray.py"')[2].partition("```")[0])
    assert "batches=3" in trainer.communicate(None, 200)[0]
    assert trainer.returncode == 0


@thorough
def test_a_local_cluster_is_private_and_ends_with_its_trainer():
    # With an address and a route, Ray would by default listen there.
    for command in ("address add 10.9.0.1/24 dev lo", "route add default dev lo src 10.9.0.1"):
        subprocess.run(["ip", *command.split()], check=True)
    environ = {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    trainer = python(TRAINER.format(workers=1), **environ)
    json.loads(trainer.stdout.readline())
    processes = alive([trainer, *trainer.children(recursive=True)])
    sockets = [each for process in processes for each in process.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
    assert not [each for each in processes if "dashboard.py" in " ".join(each.cmdline())]
    trainer.kill()
    wait_for(lambda: not alive(processes), 30)


@thorough
@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:6380", "cannot reach the Ray cluster at 127.0.0.1:6380, which RAY_ADDRESS"),
        ("ray://127.0.0.1:6380", "cannot come through Ray Client"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_a_quick_error(address, message):
    assert (
        message in python(TRAINER.format(workers=1), RAY_ADDRESS=address).communicate(None, 60)[0]
    )
