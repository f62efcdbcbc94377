"""PyTorch's own DataLoader with torchvision's decoder, which keeps Pillow out of the pipeline."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from feedrate.bench.adapter import Adapter, ImageWorkload, Space


@dataclass
class TensorImages:
    data: ImageWorkload

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        from torchvision.io import decode_image

        try:
            image = decode_image(self.data.path(index), mode="RGB")
        except RuntimeError:  # It reads only JPEG, PNG, WebP and GIF.
            image = None
        if image is None or image.ndim != 3:  # An animation comes with all of its frames.
            image = self.data.decode(self.data.read(index))
        if self.data.task == "segmentation":
            return self.data.transform(image, decode_image(self.data.mask_path(index)))
        return self.data.transform(image, self.data.target(index))


class TorchvisionDecoder(Adapter[ImageWorkload]):
    name = "torch-tv"
    decoder = "torchvision"
    filters = splits_ranks = True

    def space(self, data: ImageWorkload) -> Space:
        return self.dataloader_space(data)

    def build(self, data: ImageWorkload, folder: Path, **settings: Any) -> Iterable[Any]:
        from torch.utils.data import DataLoader

        tensors: Any = TensorImages(data)
        return DataLoader(
            tensors,
            batch_size=data.batch_size,
            sampler=data.sampler(),
            collate_fn=data.collate,
            pin_memory=data.gpu,
            persistent_workers=settings["num_workers"] > 0,
            **settings,
        )
