"""`check` passes right loaders made with real libraries, and finds the faults that they invite."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import feedrate
from support import linux_only, write_classes

pytestmark = [pytest.mark.slow, linux_only]

OFFLINE = ("NO_ALBUMENTATIONS_UPDATE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
CLASSES = ("cat", "dog", "eel", "fox")
AUGMENT = v2.Compose([v2.RandomResizedCrop(16), v2.ToImage(), v2.ToDtype(torch.float, scale=True)])
RIGHT, WRONG = [], []


def right(make):
    RIGHT.append(pytest.param(make, id=make.__name__))
    return make


def wrong(code):
    return lambda make: WRONG.append(pytest.param(make, code, id=make.__name__))


def loader(dataset, batch_size=16, **options):
    return data.DataLoader(dataset, batch_size, **{"num_workers": 2} | options)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """The libraries, 160 images in folders, and the same images shuffled into eight shards."""
    folder = tmp_path_factory.mktemp("libraries")
    with pytest.MonkeyPatch.context() as patch:
        for name in OFFLINE:
            patch.setenv(name, "1")
        patch.setenv("HF_HOME", str(folder / "hub"))
        names = {"hf": "datasets", "wds": "webdataset", "timm": "timm.data", "A": "albumentations"}
        kit = SimpleNamespace(**{key: importlib.import_module(name) for key, name in names.items()})
        kit.root = write_classes(folder / "train", CLASSES, each=40)
        files = ImageFolder(kit.root).samples
        with kit.wds.ShardWriter(f"{folder}/%d.tar", maxcount=20, verbose=0) as shards:
            for at in np.random.default_rng(0).permutation(len(files)):
                image = Image.open(files[at][0])
                shards.write({"__key__": f"{at}", "jpg": image, "cls": files[at][1]})
        kit.shards = [f"{folder}/{number}.tar" for number in range(8)]
        yield kit


def table(kit, start=0, count=800):
    labels = np.random.default_rng(start).integers(4, size=count)
    rows = kit.hf.Dataset.from_dict({"id": range(start, start + count), "label": labels})
    return rows.cast_column("label", kit.hf.ClassLabel(names=list(CLASSES)))


def documents(kit):
    draw = np.random.default_rng(0)
    texts = [draw.integers(5, 1000, draw.integers(20, 90)).tolist() for _ in range(400)]
    return kit.hf.Dataset.from_dict({"input_ids": texts})


def pack(batch):
    tokens = [token for document in batch["input_ids"] for token in document]
    return {"input_ids": [tokens[at : at + 64] for at in range(0, len(tokens) - 63, 64)]}


def masker(**options):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(number): number for number in range(1000)}, "2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", mask_token="1"
    )
    return transformers.DataCollatorForLanguageModeling(tokenizer, **options)


def mixture(kit, **options):
    sources = [table(kit, start).to_iterable_dataset(8) for start in (0, 1000)]
    return loader(kit.hf.interleave_datasets(sources, [0.7, 0.3], seed=1, **options))


@right
def datasets_table(kit):
    return loader(table(kit).with_format("torch"), shuffle=True)


@right
def datasets_masked_text(kit):
    return loader(documents(kit), shuffle=True, collate_fn=masker())


@right
def datasets_shuffled_stream(kit):
    stream = table(kit).to_iterable_dataset(8).shuffle(seed=0, buffer_size=100)
    return loader(stream, persistent_workers=True)


@right
def datasets_stream_of_one_shard(kit):
    return loader(table(kit).to_iterable_dataset().filter(lambda row: row["id"] % 3))


@right
def datasets_mixture(kit):
    return mixture(kit)


@right
def datasets_mixture_that_oversamples(kit):
    return mixture(kit, stopping_strategy="all_exhausted")


@right
def datasets_packed_stream(kit):
    stream = documents(kit).to_iterable_dataset(4).shuffle(seed=0, buffer_size=50)
    return loader(stream.map(pack, batched=True, batch_size=30), collate_fn=list)


@right
def datasets_seeded_collator_in_persistent_workers(kit):
    return loader(documents(kit), collate_fn=masker(seed=1), persistent_workers=True)


def images(kit, shards=None, **options):
    stream = kit.wds.WebDataset(shards or kit.shards, **{"shardshuffle": 8} | options)
    return stream.shuffle(50).decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, None)


@right
def webdataset_shuffled(kit):
    return loader(images(kit))


@right
def webdataset_for_validation(kit):
    stream = kit.wds.WebDataset(kit.shards[:7], shardshuffle=False).decode("torchrgb")
    return loader(stream.with_length(140, silent=True))


@right
def webdataset_batched_in_the_workers(kit):
    return loader(images(kit).batched(12), None)


@right
def webdataset_resampled(kit):
    return loader(images(kit, resampled=True, shardshuffle=False).with_epoch(160))


@right
def webdataset_mixture(kit):
    return loader(kit.wds.RandomMix([images(kit, kit.shards[:4]), images(kit, kit.shards[4:])]))


def timm_loader(kit, **options):
    options = {"is_training": True, "use_prefetcher": False, "num_workers": 2} | options
    return kit.timm.create_loader(kit.timm.ImageDataset(str(kit.root)), (3, 32, 32), 16, **options)


@right
def timm_training(kit):
    return timm_loader(kit, auto_augment="rand-m9-mstd0.5", re_prob=0.25)


@right
def timm_validation(kit):
    return timm_loader(kit, is_training=False, persistent_workers=False)


@right
def timm_mixup_under_the_prefetcher(kit):
    mixup = kit.timm.FastCollateMixup(num_classes=4)
    return timm_loader(
        kit, use_prefetcher=True, collate_fn=mixup, device=torch.device("cpu")
    ).loader


@right
def timm_endless_sampler(kit):
    return timm_loader(kit, use_multi_epochs_loader=True)


def module(kit):
    import lightning

    parts = data.random_split(ImageFolder(kit.root, AUGMENT), [0.8, 0.2])
    return lightning.LightningDataModule.from_datasets(*parts, batch_size=16, num_workers=2)


@right
def lightning_training(kit):
    return module(kit).train_dataloader()


@right
def lightning_seeded_workers(kit):
    from lightning.fabric.utilities.seed import pl_worker_init_function

    made = module(kit).val_dataloader()
    made.worker_init_fn = pl_worker_init_function
    return made


@right
def lightning_distributed_sampler(kit):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    weighted = data.WeightedRandomSampler(torch.ones(160), 320)
    sampler = DistributedSamplerWrapper(weighted, num_replicas=2, rank=1)
    return loader(ImageFolder(kit.root, AUGMENT), sampler=sampler)


class Albumented(data.Dataset):
    def __init__(self, kit):
        self.images = ImageFolder(kit.root)
        self.steps = kit.A.Compose(
            [kit.A.RandomCrop(32, 32), kit.A.HorizontalFlip(), kit.A.Normalize()],
            bbox_params=kit.A.BboxParams("pascal_voc", ["labels"]),
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = np.asarray(self.images[index][0])
        mask = (image[..., 0] > 128).astype(np.uint8)
        return self.steps(image=image, mask=mask, bboxes=[[9, 9, 30, 30]], labels=[0])


def seed_steps(_):
    worker = data.get_worker_info()
    worker.dataset.steps.set_random_seed(worker.seed)


@right
def albumentations_seeded_in_each_worker(kit):
    return loader(Albumented(kit), shuffle=True, collate_fn=list, worker_init_fn=seed_steps)


@right
def albumentations_in_the_main_process(kit):
    return loader(Albumented(kit), shuffle=True, collate_fn=list, num_workers=0)


@right
def albumentations_under_auto(kit):
    return feedrate.DataLoader(Albumented(kit), 16, True, collate_fn=list, num_workers="auto")


@wrong("repeated-randomness")
def datasets_seeded_collator(kit):
    return loader(documents(kit), collate_fn=masker(seed=1))


@wrong("duplicates")
def webdataset_with_no_split(kit):
    return loader(images(kit, workersplitter=None))


@pytest.mark.parametrize("make", RIGHT)
def test_no_false_alarm(kit, make):
    checked = feedrate.check(make(kit), previews=2, budget=60, progress=False)
    assert checked.status == "passed", checked
    assert not any("after the first" in gap for gap in checked.not_covered), checked
    assert len(checked.previews) == 2
    assert "cannot be shown" not in dict(checked.previews[0].fields)


@pytest.mark.parametrize(("make", "code"), WRONG)
def test_a_fault(kit, make, code):
    checked = feedrate.check(make(kit), budget=60, progress=False)
    assert [finding.code for finding in checked.findings] == [code], checked


def test_class_numbers_are_compared_across_libraries(kit):
    val = table(kit).cast_column("label", kit.hf.ClassLabel(names=list(CLASSES[::-1])))
    checked = feedrate.check(timm_validation(kit), val=val, progress=False)
    assert [finding.code for finding in checked.findings] == ["class-mismatch"]
