"""Inferring the task and the classes from labels. Tables and graphs both use `Targets` for it."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.tables.cells import Batch
from hpctrain.tables.table import listed
from hpctrain.tables.values import NO_TEXT, TRUTHS, Evidence, are_truths, as_numpy, is_text, kind_of
from hpctrain.text import counted, say

MOST_CLASSES = 1 << 20
_FEW_KEYS = 16
_MOST_IN_TABLES = 100  # More whole numbers than this look like amounts.


def keys_of(words: Iterable[str | None]) -> np.ndarray:
    """Return a float64 for each word that is the same on every rank, and NaN for None."""
    digest = xxhash.xxh3_64_intdigest
    return np.array(
        [np.nan if word is None else digest(word.encode()) >> 11 for word in words], float
    )


def text_keys(texts: pa.Array, seen: set[Any] | None = None) -> np.ndarray:
    """Return each text's key or NaN, and add the distinct texts to `seen`."""
    is_encoded = pa.types.is_dictionary(texts.type)
    encoded = texts if is_encoded else pc.dictionary_encode(texts, null_encoding="encode")
    words = encoded.dictionary.to_pylist()
    if seen is not None:
        seen.update(word for word in words if word is not None)
    return keys_of(words)[as_numpy(encoded.indices)]


def places_among(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index in `known` of each key, or -1."""
    # This needs no pa.array, which would import pandas.
    if len(known) <= _FEW_KEYS or len(known) * len(keys) <= _FEW_KEYS**4:
        order = np.append(np.argsort(known, kind="stable"), -1)
        found = order[np.searchsorted(known, keys, sorter=order[:-1])]
        nearest = np.append(known, np.inf)[found]
        is_equal = (nearest == keys) | (np.isnan(nearest) & np.isnan(keys))
        return np.where(is_equal, found, -1).astype(np.int32)
    return as_numpy(pc.index_in(pa.array(keys + 0.0), pa.array(known + 0.0)).fill_null(-1))


@dataclass
class Targets:
    """Reads labels as float64 keys, which become classes once all the labels have been seen."""

    is_text: bool  # The keys are hashes of text, and not the labels' numeric values.
    strip: str | None
    task: str | None  # After `settle`, this is "classes" or "regression".
    names: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.seen: set[Any] = set()
        self._evidence: Evidence = Counter()

    @classmethod
    def of(
        cls, evidence: Evidence, task: str | None, strip: str | None, version: int = 2
    ) -> Targets:
        is_text = kind_of(evidence, version) != "number" or are_truths(evidence)
        if version > 1:  # float64 cannot tell long integers apart, so they are read as text.
            is_few = task == "classes" or evidence["distinct"] <= _MOST_IN_TABLES
            is_text = is_text or bool(evidence["typed"] or (evidence["long"] and is_few))
            is_text = is_text or (task == "classes" and evidence["unparsed"] > 0)
        targets = cls(is_text and task in (None, "classes"), strip, task)
        targets._evidence = evidence if version > 1 else Counter(typed=1)
        return targets

    def keys(self, batch: Batch, column: int) -> np.ndarray:
        """Return a column's keys, with NaN for missing labels, and note the labels in it."""
        array, remedy = batch.columns[column], "If the labels are names, pass --task classes."
        array = pc.utf8_trim(array, self.strip) if self.strip and is_text(array) else array
        batch = Batch([array], [batch.titles[column]], batch.place, batch.notation, remedy=remedy)
        if self.is_text:
            kept = NO_TEXT.intersection(self.names)
            texts = batch.texts(0, kept)
            texts = texts if self._evidence["typed"] else pc.utf8_normalize(texts, "NFC")
            return text_keys(texts, None if self.names else self.seen)
        numbers, most = batch.numbers(0), {"classes": MOST_CLASSES, None: _MOST_IN_TABLES}
        if not self.names and len(self.seen) <= (limit := most.get(self.task, -1)):
            self.seen.update(pc.unique(numbers)[: limit + 1].to_pylist())
        return numbers

    def read(self, batch: Batch, column: int) -> np.ndarray:
        """Return a column's keys. A missing label is refused, as is a class that is not known."""
        if not (is_fine := np.isfinite(keys := self.keys(batch, column))).all():
            batch.refuse(int(is_fine.argmin()), column, "is no label", "Label the row, or drop it.")
        if self.names and self.task == "classes" and (unseen := self.values(keys) < 0).any():
            word = str(batch.columns[column][int(unseen.argmax())].as_py())
            remedy = "Correct it, or add such rows to the training data."
            if (bare := word.strip(".,;:!'\" ")) in map(str, self.names):
                remedy = f"To read it as {bare!r}, pass --strip-label {word.replace(bare, '')!r}."
            what = f"is not a label of the training data ({listed(self.names, 6)})"
            batch.refuse(int(unseen.argmax()), column, what, remedy)
        return keys

    def agree(self, guard: Guard) -> None:
        """Settle the task and the classes from the labels of all ranks' rows. Collective."""
        if self.is_text and not self.task and self._evidence["fraction"] > 20 and guard.rank == 0:
            say("warning: text labels are classes. If they are amounts, pass --task regression.")
        self.settle(set().union(*guard.allgather(self.seen)), _MOST_IN_TABLES)
        if self.task == "classes":
            require_classes("the training data", self.names, "Check --label.")
            warn_of_lookalikes(guard, "classes", self.names)

    def settle(self, seen: Iterable[Any], most_classes: int) -> None:
        """Set the task and the names. Up to `most_classes` whole numbers are classes by default."""
        names = sorted(seen)
        if self.is_text:  # The first spelling of a value names its class.
            is_typed = self._evidence["typed"]
            classes = {name if is_typed else _plain(name): name for name in reversed(names)}
            names = sorted(classes.values(), key=_plain if set(classes) == set(TRUTHS) else None)
            if self._evidence["long"] and not is_typed and all(map(_is_integer, classes)):
                names = sorted(map(int, classes))
        else:
            names = [name if name % 1 else int(name) for name in names]
        is_few = len(names) <= most_classes and all(isinstance(name, int) for name in names)
        self.task = self.task or ("classes" if self.is_text or is_few else "regression")
        self.names = ["target"] if self.task == "regression" else names

    @functools.cached_property
    def _spellings(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys that stand for the classes, and the class of each."""
        if not self.is_text:
            return np.array(self.names, float), np.arange(len(self.names))
        classes: dict[str, int] = {}
        names = list(map(str, self.names))
        for index, plain in enumerate(map(_plain, names)):
            spellings = (
                [plain, plain.title(), plain.upper(), TRUTHS[plain]] if plain in TRUTHS else []
            )
            classes |= dict.fromkeys(
                [plain, f"{plain}.0"] if _is_integer(plain) else spellings, index
            )
        for form in ("NFC", "NFD"):
            classes |= {unicodedata.normalize(form, name): i for i, name in enumerate(names)}
        classes |= {name: index for index, name in enumerate(names)}
        return keys_of(classes), np.array(list(classes.values()), int)

    def values(self, keys: np.ndarray) -> np.ndarray:
        """Return amounts, or indices into `names` with -1 for a missing or unknown class."""
        if self.task == "regression":
            return keys
        return np.append(self._spellings[1], -1)[places_among(self._spellings[0], keys)]

    @property
    def are_truths(self) -> bool:
        return [_plain(str(name)) for name in self.names] == ["false", "true"]

    def describe(self) -> str:
        classes = f"{len(self.names):,} classes ({listed(self.names, 6)})"
        return "a regression" if self.task == "regression" else classes


def _plain(name: str) -> str:
    is_truth = name in ("True", "False", "TRUE", "FALSE")
    return name.lower() if is_truth else re.sub(r"^(-?\d+)\.0$", r"\1", name)


def _is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9]\d*", name))


def lookalikes(what: str, names: Sequence[Any]) -> list[str]:
    """Return a warning if two names differ only in letter case, width or a last full stop."""
    first: dict[str, str] = {}
    for name in (name for name in names if isinstance(name, str)):
        plain = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'").rstrip(" .")
        if (other := first.setdefault(plain, name)) != name:
            return [f"warning: {other!r} and {name!r} look alike, but are different {what}."]
    return []


def warn_of_lookalikes(guard: Guard, what: str, names: Sequence[Any]) -> None:
    for warning in lookalikes(what, names) if guard.rank == 0 else ():
        say(warning)


def require_classes(where: str, names: Sequence[Any], remedy: str) -> None:
    if not 2 <= len(names) <= MOST_CLASSES:
        raise InputError(
            f"the labels of {where} have {counted(len(names), 'value')} ({listed(names, 6)}), "
            f"but a model needs from 2 to {MOST_CLASSES:,} classes.\n{remedy}"
        )
