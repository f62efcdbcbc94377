"""A whole workload: rows of random numbers, which a loader has to scale and batch.

Copy this file into src/feedrate/bench/workloads/, and run:

feedrate bench rows --loaders torch,feedrate
"""

from dataclasses import dataclass

import numpy as np

from feedrate.bench.workloads.base import DataSummary, Workload
from feedrate.bench.workloads.verification import BadBatchError, verify_ids

WIDTH = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Rows(Workload):
    name = "rows"

    rows: np.ndarray

    @classmethod
    def open(cls, request):
        count = int(min(request.samples or 4096, 100_000))
        rows = np.random.default_rng(0).integers(256, size=(count, WIDTH), dtype=np.uint8)
        return cls(
            summary=DataSummary("Rows", f"rows-{count}x{WIDTH}", rows.nbytes, count),
            recipe="scale to between 0 and 1",
            batch_size=request.batch_size or 64,
            rows=rows,
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] / np.float32(255), index

    def identify(self, batch):
        return batch[1].tolist()

    def check_batch(self, batch):
        if not np.array_equal(batch[0], [self[index][0] for index in self.identify(batch)]):
            raise BadBatchError("range", "the rows are not their own, scaled as asked")

    def verify(self, loader):
        return verify_ids(loader, self)
