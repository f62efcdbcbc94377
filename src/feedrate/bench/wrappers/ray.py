"""A DataLoader's parts under Ray Data. The dataset has to be indexed, and an epoch finite."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import ray.data
from ray import cloudpickle

from feedrate.bench.wrappers.base import Job, Load, Wrapper

BLOCK = 4  # The batches of one task.


class RayLoader(Wrapper):
    """Runs a task for each CPU of the cluster, which is local unless `ray.init` was called."""

    def batches(self, jobs: Iterator[Job]) -> Iterator[Any]:
        # A batch may be any object, and a block holds only columns.
        items = [{"job": cloudpickle.dumps(job)} for job in jobs]
        rows = ray.data.from_items(items, override_num_blocks=math.ceil(len(items) / BLOCK))
        rows.context.execution_options.preserve_order = True
        for row in rows.map(partial(_load_row, self.load)).iter_rows():
            yield cloudpickle.loads(row["batch"])


def _load_row(load: Load, row: dict[str, bytes]) -> dict[str, bytes]:
    return {"batch": cloudpickle.dumps(load(cloudpickle.loads(row["job"])))}
