import pickle
import sys
from types import SimpleNamespace

import pytest

from feedrate.errors import InputError, RunError, is_library, redact, summarise


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://h/a.jpg?X-Amz-Credential=K&X-Amz-Signature=abc", "https://h/a.jpg?…"),
        ("see 'https://h/a?X-Goog-Signature=abc', then", "see 'https://h/a?…', then"),
        ("no az://c/a.tar?sv=2024&sig=a%2Bb%3D.", "no az://c/a.tar?…."),
        ("(HTTP://h/a?anything)", "(HTTP://h/a?…)"),
        ("/data/https:/h/a.jpg?t=abc: gone", "/data/https:/h/a.jpg?…: gone"),
        ("with url: /b/k?X-Amz-Security-Token=abc (Caused", "with url: /b/k?… (Caused"),
        ("s3://key:secret@bucket/a", "s3://…@bucket/a"),
        ("https://me:p@ss@h:8/a@b and https://token@h", "https://…@h:8/a@b and https://…@h"),
    ],
)
def test_a_url_loses_its_secrets(text, shown):
    assert redact(text) == redact(shown) == shown
    assert summarise(OSError(text)) == f"OSError: {shown}"
    for kind in (InputError, RunError):
        assert pickle.loads(pickle.dumps(kind(text))).args == (shown,)


@pytest.mark.parametrize(
    "text",
    [
        "Did you mean https://h/a? Or\n  not?",
        "s3://bucket/what?.jpg and cat.jpg?width=3",
        "abfss://container@account.dfs.core.windows.net/a",
    ],
)
def test_text_without_a_secret_stays(text):
    assert redact(text) == text


def test_our_own_error_from_a_worker_loses_its_traceback():
    text = 'Caught it.\nTraceback (most recent call last):\n  File "<frozen a>", line 1\nBad file.'
    assert summarise(InputError(text)) == "Bad file."


def test_torch_is_a_library_wherever_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__path__=[str(tmp_path / "torch")]))
    assert is_library(str(tmp_path / "torch/nn/functional.py"))
    assert not is_library(str(tmp_path / "torch_data.py"))
