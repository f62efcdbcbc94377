"""What a DataLoader does inside the command of `script`: the training loader is taken.

The program is never resumed, and never unwound. A `finally` block or an exit handler might save
its untrained model over a checkpoint, and a shell script would go on to its next line. So all the
command's processes are killed once the answer is written.
"""

import contextlib
import gc
import os
import pickle
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import psutil
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils import data

from feedrate.errors import InputError, RunError, summarise
from feedrate.measure.call_site import CallSite
from feedrate.measure.frameworks import framework_of
from feedrate.measure.targets.script import ANSWER, PASSED, REQUEST, Request
from feedrate.measure.torch_loader import is_stream, name_of
from feedrate.measure.user_loader import UserLoader
from feedrate.system import injection
from feedrate.system.processes import PROCESS_GONE, end_processes, process_tree

_FIRST_RANK_SECONDS = 10.0
_OTHER_NODES_SECONDS = 1.0  # They may still be reading from the first node's store.


@dataclass
class _Taker:
    folder: Path
    request: Request
    seen: "weakref.WeakValueDictionary[int, Any]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    count: int = 0
    evaluating: set[int] = field(default_factory=set)
    """The ids of the loaders that were used for evaluation."""
    doubted: tuple[Any, CallSite] | None = None
    """The latest loader that was passed over, though it may be the one that trains."""
    is_taken: bool = False

    def consider(self, loader: Any) -> None:
        site, is_new = CallSite.here(), id(loader) not in self.seen
        self.seen[id(loader)] = loader
        self.count += is_new
        (self.evaluating.add if site.is_evaluation else self.evaluating.discard)(id(loader))
        if wanted := self.request.nth_loader:
            if self.count == wanted:
                self.take(loader, site)
        elif not site.is_evaluation and (
            not _is_in_order(loader) or not _any_shuffles(self.evaluating)
        ):
            self.take(loader, site)
        else:
            if self.doubted is None:
                register_optimizer_step_pre_hook(self._before_step)
            is_better = self.doubted is None or self.doubted[1].is_evaluation
            self.doubted = (loader, site) if is_better or not site.is_evaluation else self.doubted
        if is_new:
            with open(self.folder / PASSED, "a", encoding="utf-8") as file:
                print(f"{self.count} for {name_of(loader)}{site.place}", file=file)

    def _before_step(self, *_: Any) -> None:
        """The model is about to be trained, so the loader that feeds it was passed over."""
        if self.doubted and not self.is_taken:
            self.take(*self.doubted)

    def take(self, loader: Any, site: CallSite) -> NoReturn:
        self.is_taken = True
        os.environ.pop(injection.HOOKS, None)  # The processes of trials are left alone.
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        try:
            if is_first:
                print(
                    f"feedrate: taking the loader of {name_of(loader)}{site.place}. "
                    "--nth-loader chooses another.",
                    file=sys.stderr,
                    flush=True,
                )
            answer = self._answer(UserLoader(loader, framework_of(loader, site.modules)))
            if not is_first:
                time.sleep(_FIRST_RANK_SECONDS)
            partial = self.folder / f"{ANSWER}-{os.getpid()}"
            partial.write_bytes(answer)
            partial.replace(self.folder / ANSWER)
            if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
                time.sleep(_OTHER_NODES_SECONDS)
        finally:
            _end_command(self.request.caller)

    def _answer(self, loader: UserLoader) -> bytes:
        try:
            return pickle.dumps(self.request.action(loader))
        except (InputError, RunError, KeyboardInterrupt) as error:
            return pickle.dumps(error)
        except BaseException as error:
            traceback.print_exc()
            return pickle.dumps(RunError(summarise(error)))


def _is_in_order(loader: Any) -> bool:
    batching = loader.batch_sampler
    for _ in range(3):  # Accelerate shards and skips by wrapping it.
        batching = getattr(batching, "batch_sampler", batching)
    sampler = getattr(batching, "sampler", loader.sampler if batching is None else None)
    return not is_stream(loader) and (
        isinstance(sampler, data.SequentialSampler) or getattr(sampler, "shuffle", True) is False
    )


def _any_shuffles(but: set[int]) -> bool:
    loaders = (each for each in gc.get_objects() if issubclass(type(each), data.DataLoader))
    others = (each for each in loaders if id(each) not in but and "batch_sampler" in vars(each))
    return not all(map(_is_in_order, others))


def _end_command(caller: int) -> NoReturn:
    """Kill the command that `caller` started, which this process is a part of."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        root = me = psutil.Process()
        with contextlib.suppress(*PROCESS_GONE):
            root = next((each for each in me.parents() if each.ppid() == caller), me)
        end_processes(each for each in process_tree(root.pid) if each != me)
        os._exit(0)


_taker: _Taker | None = None


def _iterate(loader: Any, original: Callable[[], Any], owner: type) -> Any:
    global _taker
    if _taker is None:
        folder = Path(os.environ[injection.FOLDER])
        _taker = _Taker(folder, pickle.loads((folder / REQUEST).read_bytes()))
    is_own_use = _taker.is_taken or data.get_worker_info()
    if not is_own_use and injection.is_outermost(loader, owner, "__iter__"):
        _taker.consider(loader)
    return original()


HOOKS = {"__iter__": _iterate}
