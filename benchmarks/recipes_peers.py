"""DALI and torch-tv with a worker for each CPU, for `recipes.sh`.

On the recipes that change colours, a trial of either takes seconds, and trying fewer workers would
take minutes. The work there is all computing, so fewer workers would only leave CPUs idle.
"""

from feedrate.bench.adapters.dali import DALI
from feedrate.bench.adapters.torch_tv import TorchvisionDecoder


class Dali(DALI):
    name = "dali"

    def space(self, data):
        return super().space(data) | {"num_threads": [data.cpus], "dont_use_mmap": [True]}


class TorchTV(TorchvisionDecoder):
    name = "torch-tv"

    def space(self, data):
        return {"num_workers": [data.cpus], "prefetch_factor": [4]}
