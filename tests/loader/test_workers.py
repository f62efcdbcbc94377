"""The local backends pass the conformance test. `ray_cases.py` has Ray's."""

import functools

import pytest

from feedrate.loader.workers.process import ProcessWorker, start_process
from feedrate.loader.workers.thread import ThreadWorker
from workers import WorkerConformance, worker_spec


class TestThread(WorkerConformance):
    @pytest.fixture
    def start(self):
        return functools.partial(ThreadWorker, 0)


class TestProcess(WorkerConformance):
    @pytest.fixture
    def start(self):
        return lambda spec: ProcessWorker(
            0, lambda connection: start_process(None, connection, worker_spec(), spec)
        )
