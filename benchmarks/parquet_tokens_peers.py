"""More rows for `parquet_tokens.sh`, and shorter searches for the peers whose trials are slow."""

from functools import partial

from feedrate.bench.adapters import datasets, feedrate


class WorkerForEachCPU:
    """Decoding photos is all computing, so fewer workers would only leave CPUs idle."""

    def space(self, data):
        return {"num_workers": [data.cpus], "prefetch_factor": [4]}


class Datasets(WorkerForEachCPU, datasets.Datasets):
    name = "datasets"


class DatasetsStreaming(WorkerForEachCPU, datasets.DatasetsStreaming):
    name = "datasets-streaming"


def decode_with_torchvision(data, rows):
    import torch
    from torchvision.io import decode_image

    def load(row):
        file = torch.frombuffer(row["image"]["bytes"], dtype=torch.uint8)
        return data.transform(decode_image(file, mode="RGB"), row["label"])

    return data.collate([load(row) for row in rows.to_pylist()])


class DatasetsTV(Datasets):
    """Datasets at its best: with torchvision's decoder, in the place of its own choice, Pillow."""

    name = "datasets-tv"
    decoder = "torchvision"

    def build(self, data, folder, **settings):
        loader = super().build(data, folder, **settings)
        loader.collate_fn = partial(decode_with_torchvision, data)
        return loader


class FeedrateOnFiles(feedrate.Feedrate):
    """The same photos as plain files."""

    name = "feedrate-files"

    def convert(self, data, folder):
        pass

    def source(self, data, folder):
        return data.samples.catalog()
