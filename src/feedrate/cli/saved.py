"""Opens a file that a command's `--json` wrote, whichever command that was."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from feedrate.bench import views  # noqa: F401  # Registers the views of its results.
from feedrate.bench.compare import Changes
from feedrate.bench.doctor import DoctorReport
from feedrate.bench.result import Benchmark, Collection
from feedrate.checks.result import Checked
from feedrate.diagnosis.result import Diagnosis, Watched
from feedrate.errors import InputError
from feedrate.report.json_format import from_json
from feedrate.tuning.result import Tuning
from feedrate.units import format_bytes

MOST_BYTES = 500_000_000
_TYPE_BY_KEY: dict[str, type] = {
    "results": Benchmark,
    "benchmarks": Collection,
    "changes": Changes,
    "strategy": Tuning,
    "diagnoses": Watched,
    "bottleneck": Diagnosis,
    "findings": Checked,
    "loaders": DoctorReport,
}
"""A file does not name its type, so it is told by a key that only that type has."""


def open_saved(path: Path) -> Any:
    """Return the result in a file, which may be gzipped and in any encoding that JSON allows."""
    try:
        with open(path, "rb") as file:
            is_gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            text = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise InputError(f"it is larger than {format_bytes(MOST_BYTES)}.")
        data = json.loads(text)
        kinds = [
            kind for key, kind in _TYPE_BY_KEY.items() if isinstance(data, dict) and key in data
        ]
        if not kinds:
            raise InputError("it holds no results of feedrate. Give a file that --json wrote.")
        return from_json(text, kinds[0])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}.") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot read {path}: it is not JSON, or is cut short ({error})."
        ) from None
