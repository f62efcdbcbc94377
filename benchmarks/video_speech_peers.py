"""The peers of `video_speech.sh`, with no search. `PEERS=torch,decord` has them tuned instead."""

from parquet_tokens_peers import WorkerForEachCPU

from feedrate.bench.adapters import datasets, decord, lhotse, spdl, torch, torchcodec, webdataset


class Torch(WorkerForEachCPU, torch.Torch):
    name = "torch"


class TorchCodec(WorkerForEachCPU, torchcodec.TorchCodec):
    name = "torchcodec"

    def space(self, data):
        return super().space(data) | {"seek_mode": ["exact"]}  # The quicker one for short files.


class Decord(WorkerForEachCPU, decord.Decord):
    name = "decord"


class SPDL(spdl.SPDLVideo):
    name = "spdl-video"

    def space(self, data):
        return {"method": ["thread"], "num_workers": [data.cpus]}


class Lhotse(WorkerForEachCPU, lhotse.Lhotse):
    name = "lhotse"


class Datasets(WorkerForEachCPU, datasets.Datasets):
    name = "datasets"


class WebDataset(WorkerForEachCPU, webdataset.WebDataset):
    name = "webdataset"
