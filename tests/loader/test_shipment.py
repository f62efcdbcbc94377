"""What reaches a Ray node, without Ray: the actor's class runs in this process.

A test changes or removes what it has shipped, so that the forked worker cannot have inherited it.
"""

import importlib
import multiprocessing
import pickle
import shutil
import socket
import sys
import textwrap

import numpy as np
import pytest
import torch

import feedrate
from feedrate.errors import InputError, RunError
from feedrate.loader import rng
from feedrate.loader.jobs import Missing
from feedrate.loader.transport import serialization
from feedrate.loader.workers.process import CannotSend
from feedrate.loader.workers.ray.host import Host
from feedrate.loader.workers.ray.shipment import Shipment
from feedrate.storage.stores.credentials import Credentials
from layouts import write
from loading import Noisy, Of, plain, seed_all
from support import linux_only
from workers import fetch_spec, job, worker_spec

pytestmark = linux_only


@pytest.fixture(scope="module")
def host():
    return Host()


def ship(dataset, **changes):
    return Shipment(fetch_spec(dataset, **changes), lambda parcel: parcel)


@pytest.fixture
def load(host):
    def load(shipment, asked):
        host.start(0, worker_spec(), "the node", shipment.parcel, *shipment.secrets())
        try:
            assert host.await_ready(0)
            host.send(0, serialization.encode(asked)[0])
            return host.receive(0)[1].decode("the worker")
        finally:
            host.kill(0)
            host.reap(0)

    return load


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Imports a module from some files. `project.remove` leaves no trace of them."""
    before, folder = set(sys.modules), tmp_path / "project"

    def make(name, files, under=""):
        write(folder / under, {path: textwrap.dedent(text) for path, text in files.items()})
        monkeypatch.syspath_prepend(folder / under)
        return importlib.import_module(name)

    def remove():
        for name in set(sys.modules) - before:
            if name.startswith("shipped"):
                del sys.modules[name]
        shutil.rmtree(folder, ignore_errors=True)

    make.remove = remove
    yield make
    remove()


def test_the_programs_modules_arrive_with_what_it_has_assigned(project, load, monkeypatch):
    monkeypatch.setenv("SHIPPED_AT_IMPORT", "1")
    monkeypatch.setenv("SHIPPED_IN_A_SAMPLE", "2")
    monkeypatch.setenv("NAMED_BY_NO_CODE", "private")
    files = {
        "shipped/settings.py": "SIZE = 0",
        "shipped/unrelated.py": "PASSWORD = 'private'",
        "shipped/data/__init__.py": "from .sets import Samples",
        "shipped/data/sets.py": """
            import os, socket
            from shipped import settings

            FIRST, SCALE, UNSET = os.environ["SHIPPED_AT_IMPORT"], 0, object()
            CONNECTION = socket.socketpair()

            class Samples:
                offset = 0

                def __getitem__(self, index, default=UNSET):
                    second = os.getenv("SHIPPED_IN_A_SAMPLE")
                    others = default is UNSET, len(CONNECTION)
                    return int(FIRST), int(second), SCALE, settings.SIZE, self.offset, *others
        """,
    }
    data = project("shipped.data", files)
    importlib.import_module("shipped.unrelated")
    data.sets.SCALE, data.sets.settings.SIZE, data.Samples.offset = 3, 4, 5
    shipment = ship(data.Samples())
    project.remove()
    monkeypatch.delenv("SHIPPED_AT_IMPORT")
    monkeypatch.delenv("SHIPPED_IN_A_SAMPLE")
    assert [each.item() for each in load(shipment, job(0)).batch] == [1, 2, 3, 4, 5, True, 2]
    assert b"private" not in pickle.dumps((shipment.parcel, shipment.secrets()))


def test_a_class_of_the_script_comes_back_as_itself(load, monkeypatch):
    script = """
        from collections import namedtuple
        from random import random
        from numpy.random import rand

        Pair = namedtuple("Pair", "first second")

        class Samples:
            def __getitem__(self, index):
                return Pair(random(), rand())
    """
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    exec(textwrap.dedent(script), vars(main))
    seeds, constructor = rng.Seeds(1, 2, 3, 0, 4), vars(main.Pair)["__new__"]
    batch = load(ship(main.Samples()), job(0)._replace(seeds=seeds)).batch
    assert type(batch) is main.Pair
    assert vars(main.Pair)["__new__"] is constructor  # cloudpickle would have replaced it.
    rng.seed_globals(seeds, 0)
    assert [each.item() for each in batch] == list(main.Samples()[0])


def test_files_are_opened_again_and_not_copied(tmp_path, load):
    np.save(tmp_path / "rows.npy", np.arange(10**6))
    (tmp_path / "letters").write_bytes(b"abc")
    rows, whole = np.load(tmp_path / "rows.npy", mmap_mode="r")[10::2], torch.arange(10**4)
    views = list(whole.view(1000, 10))
    with open(tmp_path / "letters", "rb") as letters:
        shipment = ship(Of(3, lambda at: (rows[at], letters.read(1), views[at][0])))
    assert len(shipment.parcel.pickled) < 3 * whole.nbytes
    numbers, read, firsts = load(shipment, job(0, 1)).batch
    assert (numbers.tolist(), list(read), firsts.tolist()) == ([10, 12], [b"a", b"b"], [0, 10])
    (tmp_path / "rows.npy").unlink()
    with pytest.raises(RunError, match=r"the node cannot read '.*rows.npy'"):
        load(shipment, job(0))


def test_a_library_that_the_node_lacks_is_named(project, load):
    library = project("shipped", {"shipped.py": "def make(index): return index"}, "site-packages")
    shipment = ship(Of(1, library.make))
    project.remove()
    with pytest.raises(RunError, match="the node lacks the module 'shipped'"):
        load(shipment, job(0))


def test_a_skipped_sample_says_what_it_missed(tmp_path, load):
    def read(key):
        try:
            return len((tmp_path / key).read_bytes()) if "." in key else __import__(key) and 1
        except OSError:
            raise ValueError("a message without the file's name") from None

    result = load(ship(Of(3, read), skip_errors=True), job("a.txt", "os", "no_such_module"))
    file = Missing("file", str(tmp_path / "a.txt"))
    assert result.missing == (file, Missing("module", "no_such_module"))
    assert not any(each.is_here() for each in result.missing)
    (tmp_path / "a.txt").touch()
    assert file.is_here()
    assert Missing("module", "this").is_here()


def test_no_secret_is_in_what_ray_stores():
    dataset = Noisy()
    dataset.credentials = Credentials({"secret": "hunter2"})
    shipment = ship(dataset)
    assert b"hunter2" not in pickle.dumps(shipment.parcel)
    assert any(b"hunter2" in each for each in shipment.secrets())
    dataset.credentials.given["token"] = "x" * 200_000
    with pytest.raises(CannotSend, match="in private"):
        shipment.secrets()


def test_the_environment_stays_out_of_the_store_and_the_rank_arrives(project, load, monkeypatch):
    source = """
        from os import environ
        from torch.distributed import get_rank, is_initialized

        def ranks(_):
            return int(environ["rank".upper()]), get_rank() if is_initialized() else -1
    """
    make = project("shipped", {"shipped.py": source}).ranks
    with monkeypatch.context() as trainer:
        trainer.setenv("RANK", "5")
        trainer.setenv("SOME_TOKEN", "hunter2")
        trainer.setattr("feedrate.loader.workers.ray.shipment.process_group_size", lambda: 8)
        shipment = ship(Of(1, make))
    project.remove()
    assert b"hunter2" not in pickle.dumps((shipment.parcel, shipment.secrets()))
    assert [each.item() for each in load(shipment, job(0)).batch] == [5, 5]


def test_a_change_in_shared_memory_outdates_the_shipment():
    for make in (lambda: torch.zeros(()).share_memory_(), lambda: multiprocessing.Value("i", 0)):
        dataset = Noisy()
        dataset.epoch = make()
        shipment = ship(dataset)
        assert not shipment.is_outdated()
        if torch.is_tensor(dataset.epoch):
            dataset.epoch += 1
        else:
            dataset.epoch.value += 1
        assert shipment.is_outdated()


def test_the_part_that_cannot_be_sent_is_named():
    dataset = Noisy()
    with socket.socket() as dataset.log, pytest.raises(CannotSend, match=r"`dataset\.log`"):
        ship(dataset)


def test_a_dataset_that_would_fill_the_node_is_refused(host, monkeypatch):
    monkeypatch.setattr("feedrate.loader.workers.ray.host.free_memory_bytes", lambda: 10**6)
    dataset = torch.utils.data.TensorDataset(torch.zeros(10**6))
    with pytest.raises(RunError, match=r"the node has 1(\.0+)? MB of memory free"):
        host.start(0, worker_spec(), "the node", ship(dataset).parcel)


def test_without_workers_it_warns_and_gives_the_same_batches():
    def epoch(**options):
        seed_all(0)
        return plain(list(feedrate.DataLoader(Noisy(8), 2, shuffle=True, **options)))

    with pytest.warns(UserWarning, match="num_workers=0"):
        assert epoch(worker_method="ray") == epoch(num_workers="auto")


@pytest.mark.filterwarnings("error")
def test_more_workers_than_this_machine_has_cpus_get_no_warning():
    assert feedrate.DataLoader(Noisy(), num_workers=1000, worker_method="ray").num_workers == 1000


def test_without_ray_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"feedrate\[ray\]"):
        next(iter(feedrate.DataLoader(Noisy(), num_workers=1, worker_method="ray")))
