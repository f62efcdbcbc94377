"""Finds the files of a table, for one split of one configuration.

The rules are those of a Hugging Face repository: what `save_to_disk` recorded, or else what the
card (`README.md`) lists, or else what the names of the files and folders say.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import yaml

from feedrate.catalog.names import (
    COLUMNAR_SUFFIXES,
    check_split_is_meant,
    choose_one_split,
    expand_ranges,
    is_junk,
    listed,
    split_in,
)
from feedrate.catalog.textfiles import MAX_ANNOTATION_BYTES, read_text
from feedrate.errors import InputError
from feedrate.storage.base import Storage

_COMPRESSED = ("", ".gz", ".zst", ".bz2")
JSON = tuple(name + end for name in (".jsonl", ".ndjson", ".json") for end in _COMPRESSED)
SEPARATED = tuple(name + end for name in (".csv", ".tsv") for end in _COMPRESSED)

_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}[^/]*")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "config.json", "state.json")
_METADATA = ("metadata.parquet", "metadata.jsonl", "metadata.csv")  # They describe other files.
_CARD = re.compile(r"\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_DEEPEST = 5  # Folders, in which to look for a first file.
_MAX_PATTERNS = 100_000

Listing = Callable[[str], tuple[list[str], list[str]]]


class TableFiles(NamedTuple):
    keys: list[str]
    split: str | None = None
    notes: tuple[str, ...] = ()


def find_tables(
    storage: Storage,
    key: str,
    *,
    split: str | None = None,
    config: str | None = None,
    suffixes: tuple[str, ...] = COLUMNAR_SUFFIXES,
    listing: Listing | None = None,
    has_samples: Callable[[], bool] = bool,
) -> TableFiles | None:
    """Return the files with those extensions that a location stands for, or None if it has none.

    `key` is a file, a pattern such as `train-*.parquet`, or "" for the storage's root. If a folder
    `has_samples` of another kind, its tables count only if a card or the names of shards say so.
    """
    finder = _Finder(storage, suffixes, listing or storage.entries, split)
    if not key:
        return finder.in_folder(config, has_samples)
    if not (found := finder.named(key)):
        return None
    if config:
        raise InputError(f"config= chooses among a folder's files, and {key} names them already.")
    splits = set(filter(None, map(_split_of, found)))
    if split and splits:
        return finder.by_names(found)
    note = f"Using all splits: {listed(splits)}. Pass split= for one."
    return TableFiles(found, notes=(note,) if len(splits) > 1 else ())


class _Finder:
    def __init__(
        self, storage: Storage, suffixes: tuple[str, ...], listing: Listing, split: str | None
    ) -> None:
        self._storage, self._suffixes = storage, suffixes
        self._listing, self._split = listing, split
        self._place = storage.locate("")

    def named(self, key: str) -> list[str]:
        if self._storage.size(key) is not None:
            return [key] if self._is_table(key) or self._starts_as_table(key) else []
        found = expand_ranges(key) if self._is_table(key) else []
        if not found and "*" in key:
            names = filter(glob_pattern(key).fullmatch, self._listing("")[1])
            found = sorted(filter(self._is_table, names))
        if not found and self._is_table(key):
            raise InputError(f"there is no file or folder {self._storage.locate(key)}.")
        return found

    def in_folder(self, config: str | None, has_samples: Callable[[], bool]) -> TableFiles | None:
        files = self._listing("")[1]
        if self._suffixes == COLUMNAR_SUFFIXES and (saved := self._saved_to_disk(files)):
            if config:
                raise InputError(f"{self._place} has no configurations, so omit config=.")
            return saved
        has_a_table = self._has_a_table("") or bool(config and self._has_a_table(config))
        if "README.md" in files and (configs := self._card_configs(has_a_table)):
            return self._from_card(configs, config)
        if not (has_a_table and (keys := self._walk(""))):
            return None
        if not any(_SHARD.fullmatch(posixpath.basename(key)) for key in keys) and has_samples():
            return None
        tops = {key.partition("/")[0] for key in keys if _is_in_a_config(key)}
        if config or (len(tops) > 1 and all(map(_is_in_a_config, keys))):
            folders = dict.fromkeys(key.partition("/")[0] for key in keys if "/" in key)
            chosen = self._choose_config(folders, config or tops & {"default"})
            return self.by_names([key for key in keys if key.startswith(f"{chosen}/")])
        return self.by_names(keys)

    def by_names(self, keys: Sequence[str]) -> TableFiles:
        """Choose a split by the names of files and folders. Without any, a column may name it."""
        splits = {key: _split_of(key) for key in keys}
        if not (names := sorted(set(filter(None, splits.values())))):
            return TableFiles(list(keys))
        others = [key for key in keys if not splits[key]]
        if not self._split:
            check_split_is_meant([key for key in keys if splits[key]], others, self._place)
        chosen = choose_one_split(names, self._split, self._place)
        notes = [f"Using the split {chosen}."] if names[1:] else []
        if others:
            notes.append(f"Passed over {listed(others)}, whose name has no split.")
        return TableFiles([key for key in keys if splits[key] == chosen], chosen, tuple(notes))

    def _saved_to_disk(self, files: list[str]) -> TableFiles | None:
        folder, notes = "", list[str]()
        if "dataset_dict.json" in files:
            names = self._names_in("dataset_dict.json", "splits", str)
            folder = choose_one_split(names, self._split, self._place)
            notes = [f"Using the split {folder}."] if names[1:] else []
        elif not {"state.json", "dataset_info.json"} <= set(files):
            return None
        state = posixpath.join(folder, "state.json")
        names = self._names_in(state, "_data_files", lambda each: str(each["filename"]))
        return TableFiles([posixpath.join(folder, n) for n in names], folder or None, tuple(notes))

    def _names_in(self, key: str, field: str, name_of: Callable[[Any], str]) -> list[str]:
        text = read_text(self._storage, key, MAX_ANNOTATION_BYTES).content
        try:
            if names := list(map(name_of, json.loads(text)[field])):
                return names
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise InputError(f"{self._storage.locate(key)} lists no {field}. Save the dataset again.")

    def _card_configs(self, has_a_table: bool) -> dict[str, dict[str, Any]]:
        """Return the card's configurations, unless they seem to be of files of another kind."""
        try:
            text = read_text(self._storage, "README.md", MAX_ANNOTATION_BYTES).content
        except InputError:  # It is some other README.
            return {}
        if not ((front := _CARD.match(text)) and re.search("^configs:", front[1], re.MULTILINE)):
            return {}
        if not (has_a_table or any(suffix in front[1] for suffix in self._suffixes)):
            return {}
        try:
            stated = yaml.safe_load(front[1])
            return {_text(each["config_name"]): dict(each) for each in stated["configs"] or ()}
        except (yaml.YAMLError, ValueError, LookupError, TypeError, RecursionError):
            raise self._malformed_card() from None

    def _from_card(
        self, configs: dict[str, dict[str, Any]], wanted: str | None
    ) -> TableFiles | None:
        defaults = {name for name, each in configs.items() if each.get("default") is True}
        name = self._choose_config(configs, wanted or defaults or {*configs} & {"default"})
        try:
            folder = _text(configs[name].get("data_dir") or "").strip("/")
            splits = _patterns_by_split(configs[name].get("data_files"))
        except (LookupError, TypeError):
            raise self._malformed_card() from None
        notes = [f"Using the configuration {name}."] if len(configs) > 1 and not wanted else []
        if not splits:
            found = self.by_names(keys) if (keys := self._walk(folder)) else None
            return found and found._replace(notes=(*notes, *found.notes))
        split = choose_one_split(list(splits), self._split, self._place)
        notes += [f"Using the split {split}."] if len(splits) > 1 else []
        patterns = [posixpath.normpath(posixpath.join(folder, each)) for each in splits[split]]
        starts = {posixpath.dirname(re.split(r"[*?\[]", each)[0]) for each in patterns}
        present = sorted({key for start in starts for key in self._walk(start)})
        matches = {each: [*filter(glob_pattern(each).fullmatch, present)] for each in patterns}
        if not any(matches.values()) and not self._has_a_table(""):
            return None
        for pattern in (each for each, keys in matches.items() if not keys):
            raise InputError(f"{self._place} has no file like {pattern!r}, which its card lists.")
        return TableFiles(list(dict.fromkeys(chain(*matches.values()))), split, tuple(notes))

    def _choose_config(self, names: Iterable[str], wanted: str | set[str]) -> str:
        """`wanted` is the caller's choice, or else those that claim to be the default."""
        names = list(names)
        found = {wanted} & {*names} if isinstance(wanted, str) else wanted or {*names}
        if len(found) != 1:
            has = f"no configuration {wanted!r}" if isinstance(wanted, str) else "no default one"
            raise InputError(
                f"of the configurations in {self._place}, there is {has}. Pass config= with one "
                f"of: {listed(names, 30) or '(none)'}."
            )
        return min(found)

    def _malformed_card(self) -> InputError:
        return InputError(
            f"the configs in {self._storage.locate('README.md')} are malformed. Mend them, or give "
            "the files themselves, as in data/train-*.parquet."
        )

    def _has_a_table(self, folder: str) -> bool:
        """Look along one path of folders, since those of other datasets may be many and large."""
        for _ in range(_DEEPEST):
            try:
                folders, files = self._listing(folder)
            except InputError:
                return False
            if any(map(self._is_table, files)):
                return True
            if not (folders := [name for name in folders if not is_junk(name)]):
                return False
            likely = (n for n in sorted(folders) if n in ("data", "default") or split_in(n))
            folder = posixpath.join(folder, next(likely, min(folders)))
        return False

    def _walk(self, folder: str) -> list[str]:
        if folder.startswith(("/", "..")):
            raise InputError(f"the card in {self._place} names files outside it: {folder}.")
        try:
            self._listing(folder)
        except InputError:
            return []
        keys = self._storage.walk(folder, lambda inner: not _is_hidden(inner))
        return sorted(
            k for k in filter(self._is_table, keys) if posixpath.basename(k) not in _METADATA
        )

    def _is_table(self, key: str) -> bool:
        is_data = not _is_hidden(key) and posixpath.basename(key) not in _NOT_DATA
        return is_data and key.lower().endswith(self._suffixes)

    def _starts_as_table(self, key: str) -> bool:
        if self._suffixes != COLUMNAR_SUFFIXES:
            return False
        try:
            (start,) = self._storage.read_ranges([(key, 0, 6)])
        except OSError:
            return False
        return start.startswith(_MAGIC)


def _is_hidden(key: str) -> bool:
    """Spark and Delta Lake start the names of their logs and unfinished files with `_`."""
    return is_junk(key) or posixpath.basename(key).startswith(("_temporary", "_delta_log"))


def _split_of(key: str) -> str | None:
    """Return the split that a shard's name, a folder's or a file's states, in that order."""
    *folders, name = key.split("/")
    shard = _SHARD.fullmatch(name)
    if shard and (split_in(shard[1]) or folders[-1:] == ["data"]) and "." not in shard[1]:
        return shard[1]
    if folder := next((each for each in folders if split_in(each)), None):
        return folder.removeprefix("split=")
    words = re.findall("[a-z]+", name.lower())
    return next(filter(split_in, words)) if split_in(name) else None


def _is_in_a_config(key: str) -> bool:
    """Whether a file is like `en/train.parquet`: in a split, below a folder that is none."""
    top, slash, rest = key.partition("/")
    return bool(slash and _split_of(rest)) and not split_in(top) and "=" not in top


def _patterns_by_split(stated: Any) -> dict[str, list[str]]:
    if not stated:
        return {}
    entries = stated if isinstance(stated, list) else [stated]
    if all(isinstance(each, str) for each in entries):
        return {"train": entries}
    paths = {_text(each["split"]): each["path"] for each in entries}
    splits = {split: each if isinstance(each, list) else [each] for split, each in paths.items()}
    if sum(map(len, splits.values())) > _MAX_PATTERNS:
        raise TypeError
    return {split: list(map(_text, patterns)) for split, patterns in splits.items()}


def _text(value: object) -> str:
    if isinstance(value, list | dict):
        raise TypeError
    return str(value)


def glob_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a pattern in which `*` stays within a folder, and `**` does not."""
    if pattern.count("*") > 8:  # Matching takes exponential time in their number.
        raise InputError(f"the pattern {pattern!r:.80} has more than 8 stars.")
    meanings = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/?|[*?]|\[!?(?:\w-\w|[\w.])+\])", pattern)
    try:
        return re.compile(
            "".join(
                meanings.get(part, part.replace("[!", "[^")) if at % 2 else re.escape(part)
                for at, part in enumerate(parts)
            )
        )
    except re.error:
        raise InputError(f"the pattern {pattern!r:.80} is malformed.") from None
