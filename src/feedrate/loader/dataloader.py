"""`feedrate.DataLoader`: its arguments, and the methods that torch's does not have."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from feedrate.errors import InputError
from feedrate.loader import lightning
from feedrate.loader.config import FetchSpec, LoaderConfig, TorchOrder
from feedrate.loader.iterator import DataLoaderIterator, LoaderRuntime
from feedrate.loader.order import checkpoint, samplers
from feedrate.loader.stats import LoaderStats
from feedrate.loader.subsets import unwrap
from feedrate.loader.workers.pinning import can_pin
from feedrate.measure import cuda
from feedrate.measure.torch_loader import clone, is_auto, is_stream
from feedrate.torch_internals import LoaderIterator, reported_length
from feedrate.units import format_count, parse_bytes

Sample = TypeVar("Sample", covariant=True)


class Auto(int):
    """The value that `num_workers="auto"` is stored as.

    It is a number because frameworks compare it with numbers, and pass it on. Its value matters
    only where one of them builds a stock loader from it.
    """

    tunes_itself = True


class DataLoader(data.DataLoader[Sample]):
    """torch's DataLoader, with all of its arguments, on a faster engine.

    With a number of workers it gives the batches that torch's would, bit for bit. With
    `num_workers="auto"` it chooses the workers and the prefetch depth as it runs. A batch's random
    draws then follow from the seed, the epoch, the rank and its position, and not from timing.

    Args:
        dataset: Any indexed dataset or `IterableDataset`.
        batch_size: The number of samples in a batch. None turns batching off.
        shuffle: Whether to draw another order in each epoch.
        sampler: Gives the keys of the samples, in place of `shuffle`.
        batch_sampler: Gives each batch's keys, in place of `batch_size`, `shuffle`, `sampler` and
            `drop_last`.
        num_workers: The number of workers, or "auto". With 0, batches are made in this process.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Whether to return batches in pinned memory.
        drop_last: Whether to leave out a last batch that is short.
        timeout: The seconds to wait for a batch before raising an error that names the stuck
            sample. With 0, the loader warns after 60 seconds and goes on waiting.
        worker_init_fn: Is called in each worker process with that worker's number.
        multiprocessing_context: The start method of the workers, or its context.
        generator: The generator for the shuffle and for the workers' seeds.
        prefetch_factor: The number of batches in flight for each worker. "auto" ignores it.
        persistent_workers: Whether workers stay across epochs. "auto" restarts them if the dataset
            has changed, and keeps them unasked where that cannot show in a batch.
        pin_memory_device: Has no effect. Batches are pinned for the current accelerator.
        in_order: False delivers each batch as soon as it is ready.
        max_workers: The most workers that "auto" may use. Where their number would show in the
            batches, as for a sharded stream, it is that fixed number, and 4 by default.
        max_memory: The memory that "auto" keeps this process and its workers under, such as "8GB".
        worker_method: "thread" makes the workers threads, for work that releases the GIL. Their
            random draws are not repeatable. "ray" runs the workers on a Ray cluster, and gives the
            batches of "auto" with any number of them.
        device: The device to move each batch to, ahead of the step. For a GPU, batches are pinned
            and copied on a stream of their own, and fused images are normalised there.
        on_error: "skip" leaves out the samples that cannot be loaded.
        max_skipped: How many samples an epoch may skip. One more is an error.
        sampler_ahead: With "auto", how many batches a sampler of your own runs ahead of the loop.

    Example:
        ```python
        loader = feedrate.DataLoader(dataset, batch_size=64, shuffle=True, num_workers="auto")
        for images, labels in loader:
            step(images, labels)
        ```
    """

    def __init__(
        self,
        dataset: data.Dataset[Sample],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        max_workers: int | None = None,
        max_memory: int | str | None = None,
        worker_method: Literal["multiprocessing", "thread", "ray"] = "multiprocessing",
        device: torch.device | str | int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int = 100,
        sampler_ahead: int = 32,
    ) -> None:
        self.worker_method = worker_method  # torch checks the number of workers at once.
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=_workers(num_workers, dataset),
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.max_workers, self.max_memory = max_workers, max_memory
        self.device = device
        self.on_error, self.max_skipped = on_error, max_skipped
        self.sampler_ahead = sampler_ahead
        self._runtime = LoaderRuntime()
        self._torch_order: TorchOrder | None = None
        self._offset = 0
        self._check_options()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _workers(value, self.dataset) if name == "num_workers" else value)

    def __copy__(self) -> Self:
        twin: Self = clone(self, type(self), _runtime=copy.copy(self._runtime))
        return twin

    def __iter__(self) -> LoaderIterator:
        if self._has_datapipe:
            self._check_options()
            return super().__iter__()
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if isinstance(self._iterator, DataLoaderIterator):
            self._iterator.restart(self._epoch_config())
            return self._iterator
        iterator = self._get_iterator()
        vars(self)["_iterator"] = iterator  # Lightning would replay an assignment on its copy.
        return iterator

    def _get_iterator(self) -> LoaderIterator:
        """Return a new iterator. Subclasses that were written for torch's loader call this."""
        if self._has_datapipe:
            return super()._get_iterator()
        return DataLoaderIterator(self._epoch_config(), self._runtime)

    @property
    def stats(self) -> LoaderStats:
        """This epoch's figures so far, which can be read at any step.

        They are `workers`, `prefetch`, `batches`, `wait_share`, `skipped` and `replaced_workers`.

        Example:
            ```python
            print(f"{loader.stats.workers} workers, waiting {loader.stats.wait_share:.0%}")
            ```
        """
        return vars(self)["stats"] if "stats" in vars(self) else self._runtime.stats.read()

    @stats.setter
    def stats(self, value: Any) -> None:
        # A subclass that was written for torch's loader may use the name.
        vars(self)["stats"] = value

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch, and pass it on to the sampler and the dataset.

        They get it if they have a `set_epoch` of their own. With "auto", the same number gives the
        same order and the same draws again. Without this call, the loader counts its epochs itself.

        Args:
            epoch: The epoch's number, from 0. If a state was just loaded, any other number than the
                state's drops the position in that epoch.

        Example:
            ```python
            for epoch in range(epochs):
                loader.set_epoch(epoch)
                for batch in loader:
                    step(batch)
            ```
        """
        self._runtime.progress.set_epoch(epoch := _count(epoch, "epoch"))
        self._announce(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return where the loader stands, after the last batch that it delivered.

        It can be called at any step. For indexed data, one rank's state fits all ranks. For a
        stream, save a state on each.

        Returns:
            Plain values, and whatever the dataset's and the sampler's own `state_dict` give.

        Example:
            ```python
            torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, path)
            ```
        """
        # Lightning counts batches, and never asks for one past the last.
        eager_end = lightning.is_the_caller()
        return checkpoint.save(self._runtime.progress, self._parts(), eager_end=eager_end)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iterator go on from a saved state.

        Indexed data resumes on another number of ranks or with another batch size too, and gives
        each remaining sample once.

        Args:
            state_dict: What `state_dict` returned, in this or an earlier release.

        Raises:
            ValueError: If the state is damaged, or this loader cannot go on from it without losing
                or repeating samples.

        Example:
            ```python
            loader.load_state_dict(torch.load(path)["loader"])
            for batch in loader:  # The rest of that epoch.
                step(batch)
            ```
        """
        loaded = checkpoint.parse(state_dict, parts := self._parts())
        if loaded.state.announced_epoch is not None:
            self._announce(loaded.state.announced_epoch)
        self._runtime.progress = checkpoint.apply(loaded, parts)

    def check_worker_number_rationality(self) -> None:
        if not is_auto(self):
            super().check_worker_number_rationality()

    @property
    def _key_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def _has_datapipe(self) -> bool:
        return isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)

    def _announce(self, epoch: int) -> None:
        inner = unwrap(self.dataset)[0]
        datasets = [self.dataset if hasattr(self.dataset, "set_epoch") else inner]
        checkpoint.announce([*samplers.layers(self._key_sampler), *datasets], epoch)

    def _parts(self) -> checkpoint.LoaderParts:
        return checkpoint.LoaderParts(
            self.dataset,
            self._key_sampler,
            self.generator,
            is_stream=is_stream(self),
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size,
            offset=self._offset,
            workers=None if is_auto(self) else int(self.num_workers),
            persistent=bool(self.persistent_workers and self.num_workers),
        )

    def _check_options(self) -> None:
        _choice(self.worker_method, "worker_method", ("multiprocessing", "thread", "ray"))
        _choice(self.on_error, "on_error", ("raise", "skip"))
        _count(self.max_skipped, "max_skipped")
        if not _count(self.sampler_ahead, "sampler_ahead"):
            raise InputError("sampler_ahead must be 1 or more.")
        _device(self.device)
        for name, parse in (("max_workers", _count), ("max_memory", parse_bytes)):
            if (value := getattr(self, name)) is not None:
                parse(value, name)
                if not isinstance(self.num_workers, Auto):
                    raise InputError(f'{name} limits num_workers="auto", and no fixed number.')
        threads = self.worker_method == "thread"
        if is_stream(self) and self.on_error == "skip":
            raise InputError(
                'on_error="skip" needs an indexed dataset: a stream that has raised cannot go '
                "on. Catch the error inside its __iter__."
            )
        if is_stream(self) and threads and self.num_workers > 1:
            raise InputError(
                "threads cannot share out an IterableDataset, so each would give all of it. "
                "Use one thread, or processes."
            )
        is_plain = self.worker_method == "multiprocessing" and self.on_error == "raise"
        if self._has_datapipe and not (is_plain and self.device is None):
            raise InputError("DataPipes run on torch's own engine, which has only torch's options.")

    def _epoch_config(self) -> LoaderConfig:
        """Return the settings for the next epoch."""
        self._check_options()
        auto, ray, device = is_auto(self), self.worker_method == "ray", _device(self.device)
        workers = None if isinstance(self.num_workers, Auto) else int(self.num_workers)
        if ray and workers == 0:
            message = 'with num_workers=0, batches are made here. For Ray, pass "auto" or a number.'
            warnings.warn(message, stacklevel=3)
        progress = self._runtime.progress
        if auto and not (progress.epoch or progress.loaded):
            progress.epoch = lightning.first_epoch()
        if self.timeout and not self.num_workers:
            raise AssertionError("a timeout needs workers: with num_workers=0, timeout must be 0.")
        if self.num_workers and self.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0.")
        if not auto:
            self.check_worker_number_rationality()
        spec = FetchSpec(
            self.dataset,
            self.collate_fn,
            self.worker_init_fn,
            batched=self.batch_sampler is not None,
            batch_size=self.batch_size,
            drop_last=self.drop_last,
            skip_errors=self.on_error == "skip",
            probe=getattr(self, "_probe", None),
            compact=device is not None and device.type == "cuda",
        )
        return LoaderConfig(
            spec,
            self._key_sampler,
            self.generator,
            is_stream=is_stream(self),
            batches=self._parts().batches if auto else None,
            offset=self._offset,
            stated_length=reported_length(self),
            auto=auto,
            workers=workers or 0,
            prefetch_factor=self.prefetch_factor or 2,
            threads=self.worker_method == "thread",
            ray=ray,
            context=self.multiprocessing_context,
            persistent=bool(self.persistent_workers and self.num_workers),
            in_order=self.in_order,
            timeout=self.timeout,
            pin=can_pin(self.pin_memory, device),
            device=device,
            max_workers=workers if ray and workers is not None else self.max_workers,
            max_memory=None
            if self.max_memory is None
            else parse_bytes(self.max_memory, "max_memory"),
            max_skipped=self.max_skipped,
            sampler_ahead=self.sampler_ahead,
            torch_order=self._torch_order if auto else None,
        )


def _workers(value: Any, dataset: object) -> Any:
    if isinstance(value, str):
        if value != "auto":
            raise InputError(f'num_workers must be a whole number or "auto": {value!r}')
        # Lightning warns of fewer than two, and a stream would be read once by each.
        return Auto(1 if isinstance(dataset, data.IterableDataset) else 2)
    return value


def _count(value: Any, name: str) -> int:
    try:
        if (number := operator.index(value)) >= 0:
            return number
    except TypeError:
        pass
    raise InputError(f"{name} must be a whole number, 0 or more: {value!r}")


def _choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        *others, last = (f'"{each}"' for each in choices)
        raise InputError(f"{name} must be {', '.join(others)} or {last}: {value!r}")


def _device(value: Any) -> torch.device | None:
    try:
        device = None if value is None else torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={value!r} names no device: {error}") from None
    if device is None or device.type != "cuda":
        return device
    if (device.index or 0) >= (count := cuda.device_count()):
        found = f"only {format_count(count, 'GPU')}" if count else "none"
        raise InputError(f"device={value!r} needs that GPU, and torch finds {found}.")
    return cuda.current_device() if device.index is None else device
