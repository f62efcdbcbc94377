"""Lhotse: cuts of the recordings in place, in its own dynamic buckets."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, EpochCounter, Space, SpeechWorkload

_MOST_BUCKETS, _BATCHES_IN_BUCKET = 30, 4


def cut_of(data: SpeechWorkload, index: int) -> Any:
    """In a program of your own, the cuts come from a manifest."""
    from lhotse import AudioSource, Recording

    frames, rate, channels, *_ = data.recording(index)
    source = AudioSource("file", list(range(channels)), data.path(index))
    cut = Recording(str(index), [source], rate, frames, frames / rate).to_cut()
    return cut.resample(data.recipe.sample_rate) if rate != data.recipe.sample_rate else cut


@dataclass
class Utterances:
    data: SpeechWorkload

    def __getitem__(self, cuts: Any) -> Any:
        waveforms = ((cut.load_audio(), int(cut.recording_id)) for cut in cuts)
        return self.data.collate([(w.mean(0) if len(w) > 1 else w[0], i) for w, i in waveforms])


class Lhotse(Adapter[SpeechWorkload]):
    name = "lhotse"
    workloads = ("speech",)
    requires = ("lhotse>=1.33,<2", "scipy")  # It resamples with SciPy, unless it finds torchaudio.
    modules = ("lhotse", "lhotse.dataset")
    # Or it tries others first, and wants a program of its own for SPHERE.
    environ = {"LHOTSE_AUDIO_BACKEND": "LibsndfileBackend"}  # noqa: RUF012
    splits_ranks = True

    def space(self, data: SpeechWorkload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: SpeechWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from lhotse import CutSet
        from lhotse.dataset import DynamicBucketingSampler
        from torch.utils.data import DataLoader

        # Each bucket ends an epoch on a short batch.
        buckets = len(data) // (_BATCHES_IN_BUCKET * data.batch_size)
        sampler = DynamicBucketingSampler(
            CutSet.from_cuts(cut_of(data, index) for index in range(len(data))),
            max_duration=data.budget / data.recipe.sample_rate,
            num_buckets=min(max(buckets, 2), _MOST_BUCKETS),
            shuffle=True,
            seed=data.seed,
            rank=data.rank,
            world_size=data.ranks,
        )
        utterances: Any = Utterances(data)
        loader = DataLoader(
            utterances,
            sampler=sampler,
            batch_size=None,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
        return EpochCounter(loader, sampler.set_epoch)
