"""An adapter for a pool of threads, which takes part in every scenario on a local disk.

feedrate bench --loaders torch,examples/own_adapter.py:Threads --where label=0,2,7 --ranks 2
"""

from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import BatchSampler

import feedrate


class Loader:
    def __init__(self, data, threads):
        self.data, self.pool = data, ThreadPoolExecutor(threads)
        self.batches = BatchSampler(data.sampler(), data.batch_size, drop_last=False)

    def load(self, index):
        image = self.data.decode(self.data.read(index))
        return self.data.transform(image, self.data.target(index))

    def __iter__(self):
        for indices in self.batches:
            yield self.data.collate(list(self.pool.map(self.load, indices)))


class Threads(feedrate.Adapter):
    filters = splits_ranks = True  # `data.sampler()` does both.

    def space(self, data):
        return {"threads": self.worker_counts(data)}

    def build(self, data, folder, threads):
        return Loader(data, threads)
