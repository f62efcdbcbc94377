"""An environment for each peer, which shares the user's own torch.

Peers conflict with one another, and a second torch would cost gigabytes and spoil the comparison.
So a peer's environment is a bare venv with a `.pth` file that puts this interpreter's packages
behind its own. pip sees those, and installs only what is missing or must differ.
"""

import contextlib
import functools
import os
import shutil
import site
import socket
import struct
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from feedrate.bench.result import Installation
from feedrate.errors import InputError, RunError
from feedrate.report.json_format import from_json, to_json
from feedrate.system.jobs.outcome import JobLimits
from feedrate.system.jobs.supervisor import run_command
from feedrate.system.machine import installed_versions
from feedrate.system.own_folder import (
    cache_folder,
    cache_root,
    digest,
    files_in,
    filling,
    is_complete,
)

_SHARED = ("torch", "torchvision")
INSTALL_SECONDS = 1800


@dataclass(frozen=True)
class Environment:
    requires: Sequence[str]

    @functools.cached_property
    def folder(self) -> Path:
        base = (sys.version, _base_folders(), installed_versions([*_SHARED, "numpy", "pillow"]))
        name = Requirement(self.requires[0]).name
        return cache_root() / "environments" / f"{name}-{digest(base, list(self.requires))}"

    @property
    def python(self) -> str | None:
        """The interpreter that has the requirements, if one has. It may be the user's own."""
        if self.requires and is_complete(self.folder):
            return self._own_python
        return sys.executable if all(map(_is_satisfied, self.requires)) else None

    def versions(self) -> dict[str, str]:
        """Return the versions of the requirements, and of the libraries that all loaders use."""
        names = [*(Requirement(each).name for each in self.requires), *_SHARED, "numpy", "pillow"]
        own = {}
        if self.python != sys.executable:
            found = metadata.distributions(path=[self._path("purelib"), self._path("platlib")])
            own = {canonicalize_name(each.name): each.version for each in found}
        shadowed = {name: own[key] for name in names if (key := canonicalize_name(name)) in own}
        found_anywhere = installed_versions(names) | shadowed
        return {name: found_anywhere[name] for name in names if name in found_anywhere}

    def installation(self) -> Installation | None:
        """Return what installing cost, or None if the user had the library already."""
        with contextlib.suppress(OSError, InputError):
            if self.requires:
                return from_json((self.folder / "installation.json").read_bytes(), Installation)
        return None

    def install(self, log: Path) -> None:
        cache_folder("environments")
        with filling(self.folder):
            # Our own pip will do, if we have one. Debian's Python comes without ensurepip.
            venv.create(self.folder, symlinks=os.name != "nt", with_pip=not _is_satisfied("pip"))
            links = "".join(f"import site; site.addsitedir({p!a})\n" for p in _base_folders())
            Path(self._path("purelib"), "base.pth").write_text(links, encoding="ascii")
            pins = self.folder / "constraints.txt"
            pins.write_text("".join(f"{n}=={v}\n" for n, v in installed_versions(_SHARED).items()))
            pip = [self._own_python, "-m", "pip", "install", "--no-input", "-c", str(pins)]
            started, before = time.monotonic(), self._size_bytes()
            outcome = run_command(
                child_command(sys.executable),
                {"job": "install", "command": [*pip, *self.requires]},
                JobLimits(INSTALL_SECONDS),
                log=log,
                environ=os.environ,
            )
            if not outcome.ok or outcome.value:
                raise RunError(outcome.reason or _pip_error(log))
            cost = Installation(time.monotonic() - started, self._size_bytes() - before)
            (self.folder / "installation.json").write_text(to_json(cost), encoding="ascii")

    def _size_bytes(self) -> int:
        return sum(path.lstat().st_size for path in files_in(Path(self._path("purelib"))))

    @property
    def _own_python(self) -> str:
        return str(Path(self._path("scripts"), "python.exe" if os.name == "nt" else "python"))

    def _path(self, kind: str) -> str:
        folder = str(self.folder)
        return sysconfig.get_path(kind, "venv", {"base": folder, "platbase": folder})


def child_command(python: str) -> list[str]:
    # -P keeps the current folder off the path, where a file such as ffcv.py would hide its library.
    return [python, "-P", "-m", "feedrate.bench.runner.child"]


@functools.cache
def offline_prefix() -> tuple[str, ...]:
    """Return a command prefix that takes the network away, where the system allows that.

    Some peers send telemetry or look for updates, and not all of them have a switch.
    """
    as_user = ["--map-current-user", "--keep-caps", "--net"]  # To bring its loopback up.
    for flags in (["--net"], as_user) if shutil.which("unshare") else ():
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.run(["unshare", *flags, "true"], check=True, capture_output=True, timeout=10)
            return ("unshare", *flags)
    return ()


def raise_loopback() -> None:
    """Bring the loopback interface up. Behind `offline_prefix`, it starts down."""
    if sys.platform == "linux":
        import fcntl

        get_flags, set_flags, up, request = 0x8913, 0x8914, 1, struct.Struct("16sH22x")
        with contextlib.suppress(OSError), socket.socket() as handle:
            _, flags = request.unpack(fcntl.ioctl(handle, get_flags, request.pack(b"lo", 0)))
            if not flags & up:
                fcntl.ioctl(handle, set_flags, request.pack(b"lo", flags | up))


def _base_folders() -> list[str]:
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [path for path in sys.path if path in folders]


def _is_satisfied(text: str) -> bool:
    requirement = Requirement(text)
    if requirement.marker and not requirement.marker.evaluate():
        return True
    version = installed_versions([requirement.name]).get(requirement.name)
    if version is None or requirement.url or requirement.extras:
        return False
    return requirement.specifier.contains(version, prereleases=True)


def _pip_error(log: Path) -> str:
    """Quote pip's last error. It has no codes, so the line is found by its wording."""
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()]
    errors = [line for line in lines if "Error:" in line] or [
        line for line in lines if line.lower().startswith("error:")
    ]
    return f"pip failed: {errors[-1][:300]}" if errors else "pip failed"
