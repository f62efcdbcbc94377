"""What users have stored must open whole in every later release. Never edit these files."""

import json
from pathlib import Path

import pytest

from feedrate.bench.compare import Changes
from feedrate.bench.doctor import DoctorReport
from feedrate.bench.result import Benchmark, Collection
from feedrate.checks.result import Checked
from feedrate.diagnosis.result import Diagnosis, Watched
from feedrate.errors import InputError
from feedrate.report.json_format import from_json, to_json
from feedrate.tuning.remembered import Remembered
from feedrate.tuning.result import Tuning

FORMATS = Path(__file__).with_name("formats")
KINDS = {"bench": Benchmark, "tuning": Tuning, "remembered": Remembered, "doctor": DoctorReport}
KINDS |= {"auto-tuning": Tuning, "diagnosis": Diagnosis, "run": Watched, "check": Checked}
KINDS |= {"collection": Collection, "changes": Changes}


def holds(new, old):
    """Whether all that was stored is still there. Later releases may add to it."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", KINDS)
def test_a_stored_file_opens_whole(name):
    text = (FORMATS / f"{name}-1.json").read_text()
    assert holds(json.loads(to_json(from_json(text, KINDS[name]))), json.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "Upgrade feedrate"),
        ('{"format": 1}', "missing required field"),
        ("[1]", "no benchmark file"),
        ("{", "no benchmark file"),
    ],
)
def test_other_files_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        from_json(text, Benchmark)
