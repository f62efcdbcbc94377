"""Finding a user's loader: in an object, by its name, and in a running script."""

import json
import sys
from operator import attrgetter

import pytest
import torch
from torch.utils.data import DataLoader

import feedrate
from feedrate.errors import InputError, RunError
from feedrate.measure.frameworks import as_arguments, notices_on_arguments
from feedrate.measure.targets import script_hooks, with_loader
from feedrate.measure.targets.script import Request
from feedrate.measure.user_loader import find_loader
from support import feedrate as command
from support import linux_only, torchrun

SIZE = attrgetter("loader.batch_size")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)


class Doubling:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (2 * batch for batch in self.loader)


class Module:
    """The hooks of a LightningDataModule."""

    def __init__(self):
        self.data, self.calls = None, []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(stage)
        self.data = torch.randperm(8)

    def train_dataloader(self):
        return {"photos": DataLoader(self.data, 2)}


def test_a_wrapped_loader_is_found_and_can_be_wrapped_again():
    wrapper = Doubling(Doubling(inner := DataLoader(range(2))))
    found = find_loader(wrapper)
    assert found.loader is inner
    assert [notice.code for notice in found.notices] == ["wrapper"]
    assert list(found.rewrap(DataLoader([5]))) == [20]
    assert list(wrapper) == [0, 4]
    assert find_loader(feedrate.watch(wrapper)).loader is inner
    assert find_loader(range(9)) is None
    with pytest.raises(InputError, match="holds 2 loaders, of range of 2 and list of 1"):
        find_loader([wrapper, DataLoader([1])])


def test_a_data_module_is_set_up_once_and_draws_nothing_from_the_caller():
    module, before = Module(), torch.get_rng_state()
    for _ in range(2):
        assert find_loader(module).loader.dataset is module.data
    assert module.calls == ["prepare", "fit"]
    assert torch.equal(before, torch.get_rng_state())


FACTORIES = """
import argparse, torch
def build(size, root="."):
    return torch.utils.data.DataLoader(root, size)
def parsing():
    parser = argparse.ArgumentParser()
    parser.add_argument("--size", type=int)
    return build(parser.parse_args().size)
"""


def test_a_factory_takes_arguments_or_a_command_line(tmp_path):
    (tmp_path / "factories.py").write_text(FACTORIES)
    both = attrgetter("loader.batch_size", "loader.dataset")
    assert with_loader(["factories.py:build(3, root='s3://a(b)')"], both) == (3, "s3://a(b)")
    assert with_loader(["factories.py:parsing", "--size", "7"], SIZE) == 7
    with pytest.raises(InputError, match=r"'factories.py:build\(size=..., root=...\)'"):
        with_loader(["factories.py:build"], SIZE)


def test_settings_have_the_frameworks_names():
    settings = {"num_workers": 4, "prefetch_factor": 2}
    assert as_arguments(settings, "") == "num_workers=4, prefetch_factor=2"
    assert as_arguments(settings, "timm") == "num_workers=4"
    assert "dataloader_num_workers=4" in as_arguments(settings, "transformers")
    assert not notices_on_arguments(settings, "timm")
    assert "prefetch_factor=8" in str(notices_on_arguments({"prefetch_factor": 8}, "timm")[0])


SCRIPT = """
import atexit, sys, tempfile, torch
from pathlib import Path
from torch.utils.data import DataLoader

class Files(torch.utils.data.Dataset):
    def __len__(self): return 16
    def __getitem__(self, i): return len(Path(folder, "sample").read_text()), i

def validate():
    list(DataLoader(Files(), 2, shuffle=True))

atexit.register(Path("saved").touch)
print("chatter")
with tempfile.TemporaryDirectory(dir=".") as folder:
    Path(folder, "sample").write_text("text")
    try:
        validate()
        for batch in DataLoader(Files(), int(sys.argv[2]), shuffle=True):
            Path("trained").touch()
    finally:
        Path("saved").touch()
"""


@linux_only
def test_a_script_is_measured_at_its_training_loader_and_goes_no_further(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    line = f"{sys.executable} train.py --size 4; touch after"
    done = command(
        "diagnose", "--step", "20ms", "--budget", 4, "--json", "o", "--", "sh", "-c", line
    )
    assert done.returncode == 0, done.stderr
    assert "chatter" not in done.stdout
    assert "taking the loader of Files of 16 at train.py:19" in done.stderr
    assert json.loads((tmp_path / "o").read_text())["batch_size"] == 4
    assert not {"trained", "saved", "after"} & {path.name for path in tmp_path.iterdir()}


def test_a_command_without_a_loader_is_an_error():
    with pytest.raises(InputError, match="without using a DataLoader"):
        with_loader([sys.executable, "-c", ""], SIZE)
    with pytest.raises(RunError, match="ended with status 3"):
        with_loader([sys.executable, "-c", "exit(3)"], SIZE)


class Taken(Exception):
    pass


@pytest.mark.parametrize(
    ("script", "nth", "taken"),
    [
        ("use(one); use(two)", None, 1),
        ("with torch.no_grad(): use(one)\nuse(two)", None, 2),
        ("val_loader = one\nuse(val_loader)\nuse(two)", None, 2),
        ("def evaluate(): use(one)\nevaluate()\nuse(two)", None, 2),
        ("def train_and_evaluate(): use(one)\ntrain_and_evaluate()", None, 1),
        ("use(in_order); use(two)", None, 2),
        ("use(in_order)\nwith torch.no_grad(): use(one)\nstep()\nuse(two)", None, 3),
        ("use(one); use(one); use(in_order); use(two)", 2, 3),
    ],
)
def test_which_loader_is_taken(script, nth, taken, tmp_path, monkeypatch):
    def take(_, loader, site):
        raise Taken(loader.batch_size)

    hooks = []
    monkeypatch.setattr(script_hooks._Taker, "take", take)
    monkeypatch.setattr(script_hooks, "register_optimizer_step_pre_hook", hooks.append)
    names = {"torch": torch, "use": script_hooks._Taker(tmp_path, Request(SIZE, nth, 0)).consider}
    names |= {"one": DataLoader([0], 1, True), "two": DataLoader([0], 2, True)}
    names |= {"in_order": DataLoader([0], 3), "step": lambda: hooks[0]()}
    (path := tmp_path / "script.py").write_text(script)

    def train():  # This test's own name would say that it evaluates.
        exec(compile(script, path, "exec"), names)

    with pytest.raises(Taken, match=str(taken)):
        train()


@slow
@linux_only
def test_all_ranks_of_a_script_are_checked_together(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.replace(", shuffle=True):", "):"))
    done = command("check", "--json", "o", "--", *torchrun(2), "train.py", "--size", 4)
    assert done.returncode == 1, done.stderr
    assert "rank" in done.stdout.lower()
    assert json.loads((tmp_path / "o").read_text())["findings"]
    assert not (tmp_path / "trained").exists()


FRAMEWORKS = """
import sys, torch
from torch.utils.data import DataLoader
rows = [{"x": torch.zeros(2)}] * 64

def lightning():
    import lightning as L
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def train_dataloader(self): return DataLoader(rows, 4)
        def val_dataloader(self): return DataLoader(rows, 2)
        def training_step(self, batch): return self.layer(batch["x"]).sum()
        def validation_step(self, batch): pass
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    return L.Trainer(accelerator="cpu", max_epochs=1, logger=False), Module()

def trainer():
    from transformers import Trainer, TrainingArguments
    class Model(torch.nn.Linear):
        def forward(self, x): return (super().forward(x).sum(),)
    options = TrainingArguments("out", per_device_train_batch_size=4, use_cpu=True, report_to=[])
    return Trainer(Model(2, 1), options, train_dataset=rows)

def module(): return lightning()[1]
def unfitted(): return lightning()[0]

if __name__ == "__main__":
    if sys.argv[1] == "lightning":
        fitter, model = lightning()
        fitter.fit(model)
    else:
        trainer().train()
"""


@slow
def test_lightning_is_reached(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "lit.py").write_text(FRAMEWORKS)
    assert with_loader([sys.executable, "lit.py", "lightning"], SIZE) == 4
    assert with_loader(["lit.py:module"], SIZE) == 4
    with pytest.raises(InputError, match="no data until it fits"):
        with_loader(["lit.py:unfitted"], SIZE)


@slow
@pytest.mark.usefixtures("quick_trials")
def test_a_trainer_is_reached_and_advised_in_its_own_names(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "hf.py").write_text(FRAMEWORKS)
    assert with_loader([sys.executable, "hf.py", "hf"], attrgetter("framework")) == "transformers"
    best = with_loader(["hf.py:trainer"], feedrate.tune)
    assert "dataloader_num_workers=0" in repr(best)
    assert len(list(best.loader())) == 16


@slow
@pytest.mark.parametrize("kind", ["prefetch", "multi-epochs", "stateful"])
@pytest.mark.usefixtures("quick_trials")
def test_other_libraries_loaders_are_tuned(kind):
    if kind == "stateful":
        stateful = pytest.importorskip("torchdata.stateful_dataloader")
        loader = stateful.StatefulDataLoader(range(32), 4, num_workers=1)
        loader.load_state_dict(loader.state_dict())
    else:
        loader = pytest.importorskip("timm.data").create_loader(
            torch.utils.data.Subset(
                pytest.importorskip("torchvision").datasets.FakeData(), range(8)
            ),
            (3, 8, 8),
            4,
            num_workers=1,
            device=torch.device("cpu"),
            use_multi_epochs_loader=kind == "multi-epochs",
        )
        loader.dataset.dataset.transform = loader.dataset.transform
    best = feedrate.tune(loader, space={"num_workers": [0]}, progress=False)
    assert {trial.status for trial in best.trials} == {"ok"}
    assert {size for trial in best.trials for size in trial.timing.batch_sizes} == {4}
    assert type(best.loader()) is type(loader)
