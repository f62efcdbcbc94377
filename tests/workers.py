"""What every worker backend has to do. A subclass gives the fixture `start`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import default_collate

from feedrate.loader.config import FetchSpec
from feedrate.loader.jobs import BatchJob
from feedrate.loader.workers.isolation import TorchModes
from feedrate.loader.workers.server import WorkerSpec
from feedrate.protocols.tracked_keys import NO_SAMPLE
from support import wait_for


class Keyed:
    """A sample is large enough for a buffer of its own. Some keys fail, and some are slow."""

    def __getitem__(self, key):
        if key == "bad":
            raise KeyError("no such sample")
        if key == "slow":
            self.take_a_while()
        return torch.full((20_000,), key if type(key) is int else -1)

    def take_a_while(self):
        time.sleep(0.8)


def fetch_spec(dataset, **changes):
    options = {"batched": True, "batch_size": 2, "drop_last": False, "skip_errors": False}
    return FetchSpec(dataset, default_collate, None, **options | changes)


def worker_spec():
    return WorkerSpec(0, 1, 0, dies_with_thread=False, modes=TorchModes.now(), forbids_cuda=True)


def job(*keys):
    return BatchJob(0, 0, list(keys), None)


class WorkerConformance:
    @pytest.fixture
    def receiver(self):
        """The one thread that waits for a worker, as the dispatcher has."""
        with ThreadPoolExecutor(1) as thread:
            yield thread

    @pytest.fixture
    def worker(self, start, receiver):
        worker = start(fetch_spec(Keyed()))
        assert receiver.submit(worker.await_ready).result(120)
        yield worker
        worker.kill()

    def test_each_job_gets_one_result_in_order_and_it_stays_valid(self, worker, receiver):
        worker.read_ahead([0, 1])
        for first in range(0, 24, 2):
            worker.send(job(first, first + 1))
        results = [receiver.submit(worker.receive).result(30) for _ in range(12)]
        for _ in range(12):  # These take whichever buffers are free.
            worker.send(job(99, 99))
            receiver.submit(worker.receive).result(30).batch.add_(1)
        batches = torch.cat([each.batch for each in results])
        assert torch.equal(batches, torch.arange(24)[:, None].expand(24, 20_000))
        assert all(each.cost.size_bytes >= each.batch.nbytes for each in results)
        assert worker.memory_bytes() >= 0
        worker.stop()
        assert receiver.submit(worker.receive).result(30) is None
        assert worker.exit_code() == 0

    def test_an_error_is_a_result_and_the_worker_goes_on(self, worker, receiver):
        worker.send(job(1, "bad"))
        worker.send(job(2))
        failed, good = (receiver.submit(worker.receive).result(30) for _ in range(2))
        assert type(failed.error) is KeyError
        assert "while loading sample 'bad'" in str(failed.error)
        assert (good.error, good.batch[0, 0]) == (None, 2)
        worker.kill()
        assert receiver.submit(worker.receive).result(30) is None
        worker.exit_code()

    def test_a_busy_worker_says_where_it_is_and_can_be_killed(self, worker, receiver):
        assert worker.sample() == NO_SAMPLE
        waiting = receiver.submit(worker.receive)
        worker.send(job(0, "slow", *["slow"] * 200))
        wait_for(lambda: worker.sample() >= 1, 30)
        assert "take_a_while" in worker.stack()
        worker.check()
        assert not waiting.done()
        threading.Thread(target=worker.kill).start()
        assert waiting.result(30) is None
        worker.exit_code()
