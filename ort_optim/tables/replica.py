"""Serve an exported model, and keep it current from the checkpoints of its trainer."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim import bounded_json, forks
from ort_optim.atomic import FilePath
from ort_optim.checkpoint.contents import Section, buffer_key, fingerprint, state_key, weights_key
from ort_optim.checkpoint.matching import check_base, check_lora_scale
from ort_optim.checkpoint.saved import Saved, opened
from ort_optim.devices import ort
from ort_optim.devices.buffers import HostBuffer
from ort_optim.interrupts import uninterrupted
from ort_optim.model import notes, storage
from ort_optim.names import listed
from ort_optim.tables import cuckoo
from ort_optim.tables import ids as raw
from ort_optim.tables.exporting import METADATA_KEY, METADATA_VERSION, encoding
from ort_optim.tables.keys import saved_ids
from ort_optim.tables.quantizing import quantized

_LARGEST_CONSTANT = 1024  # Shapes and axes stay in the graph, where ORT can fold them.


@dataclass(frozen=True)
class _Ids:
    """A table's ids by row, and if they are integers, the model's `keys` and `rows`."""

    by_row: np.ndarray
    search: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True)
class _Weight:
    """A tensor as the model's inputs have it: as itself, or as its quantized `parts`.

    `shape` is the trainer's. Each part may have room for more rows. The model takes one of those,
    of zeros, if it is `padded`.
    """

    shape: tuple[int, ...]
    parts: Mapping[str, np.ndarray]
    padded: bool
    bits: int | None

    def arrays(self, more: int = 0) -> dict[str, np.ndarray]:
        return {name: x[: self.shape[0] + more] if x.ndim else x for name, x in self.parts.items()}

    def copy(self) -> _Weight:
        return replace(self, parts={name: x.copy() for name, x in self.parts.items()})

    def with_room(self, rows: int) -> _Weight:
        if all(rows < len(x) for x in self.parts.values()):
            return self
        length = max(rows + 1, self.shape[0] * 3 // 2)
        parts = {name: HostBuffer(x).enlarged(length).exposed for name, x in self.parts.items()}
        return replace(self, parts=parts)

    def taking(self, name: str, saved: Saved, key: str) -> _Weight:
        """Write what the checkpoint has under `key`, for which there is room."""
        new = replace(self, shape=saved.tensors[key].shape)
        for part in self.parts.values() if self.padded else ():
            part[new.shape[0]] = 0
        if self.bits is None:
            saved.read_into(key, HostBuffer(new.arrays()[name]))
            return new
        for rows, values in saved.pieces(key):
            for part, own in zip(
                self.parts.values(), quantized(name, values, self.bits), strict=True
            ):
                part[rows] = own
        return new


class Replica:
    """A plain ONNX Runtime session whose weights are inputs, so that `apply` can replace them.

    `model` is a file that `Trainer.export` wrote. `options` go to `InferenceSession`.
    """

    def __init__(self, model: FilePath, **options: Any) -> None:
        self._model, arrays = storage.load(model)
        graph, self._options = self._model.graph, options
        entries = {entry.key: entry.value for entry in self._model.metadata_props}
        self._facts = facts = bounded_json.parse(entries.get(METADATA_KEY, '{"version": 1}'))
        if facts["version"] not in range(1, METADATA_VERSION + 1):
            raise ValueError(f"{str(model)!r} is of a newer release; upgrade ort-optim")
        if merged := facts.get("merged"):
            raise ValueError(
                f"the adapters {listed(merged, 4)} are merged into the weights of {str(model)!r}, "
                "so it cannot follow their checkpoints; export it again after each change"
            )
        self._checkpoints: Sequence[str] = facts.get("checkpoints", ())
        narrow = {
            n: own for n, own in facts.get("quantized", {}).items() if own["parts"][0] in arrays
        }
        declared, coded = (
            {v.name for v in graph.input},
            {own["parts"][0] for own in narrow.values()},
        )
        for name, array in list(arrays.items()):
            is_weight = array.dtype in storage.FLOATS or array.size > _LARGEST_CONSTANT
            if name not in declared and (is_weight or name in coded):
                graph.input.append(storage.declare(name, array))
            elif name not in declared:
                graph.initializer.append(storage.to_proto(name, arrays.pop(name)))
        self._keys = {n: own for n, own in facts.get("keys", {}).items() if n in arrays | narrow}
        self._ids = {name: self._exported_ids(own, arrays) for name, own in self._keys.items()}
        self._weights: dict[str, _Weight] = {}
        parts = {n: {part: arrays.pop(part) for part in own["parts"]} for n, own in narrow.items()}
        for name, held in (parts | {name: {name: array} for name, array in arrays.items()}).items():
            shape, own = next(iter(held.values())).shape, narrow.get(name, {})
            if (padded := name in self._keys and facts["version"] > 1) or own:
                shape = (shape[0] - padded, *own.get("row", shape[1:]))
            self._weights[name] = _Weight(shape, held, padded, own.get("bits"))
        # The weights that are not the original model's, and that model's values where known.
        self._set: set[str] = set(facts.get("set", ())) & self._weights.keys()
        self._originals: dict[str, tuple[_Weight, _Ids | None]] = {}
        self._turns, self._damage = _Turns(), ""
        self._session, self._feeds = self._open(self._ids), self._as_feeds()

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As `InferenceSession.run`. Any threads may call it, and each call sees one checkpoint."""
        if self._keys:
            input_feed = {
                n: raw.signed(x) if type(x) is np.ndarray else x for n, x in input_feed.items()
            }
        with self._turns.shared():
            if self._damage:
                raise RuntimeError(f"{self._damage}; apply a whole checkpoint")
            return self._session.run(output_names, {**input_feed, **self._feeds})

    def apply(self, path: FilePath) -> None:
        """Take up a whole checkpoint, or the changes since the last. A refused one changes nothing.

        Calls of `run` wait only while the rows are written.
        """
        with self._turns.preparing, opened(path) as saved:
            saved.verify()
            if saved.base and saved.bases.isdisjoint(self._checkpoints):
                at = f"checkpoint {self._checkpoints[0]:.12}" if self._checkpoints else "none"
                raise saved.refusal(
                    f"does not fit: it holds the changes since its base, checkpoint "
                    f"{saved.base:.12}, and this replica is at {at}; apply a whole checkpoint, "
                    "and then each file of changes in order"
                )
            try:
                sources = self._sources(saved)
                ids, reverted = self._next_ids(saved, sources), self._reverted(sources)
                for name, key in sources.items():  # A row that cannot be quantized is refused.
                    for _, values in saved.pieces(key) if self._weights[name].bits else ():
                        quantized(name, values, self._weights[name].bits or 8)
            except (KeyError, TypeError, ValueError) as error:
                raise saved.refusal(f"does not fit: {error}") from None
            ids |= {name: own for name, (_, own) in reverted.items() if own}
            renamed = any(not own.search and own is not self._ids[n] for n, own in ids.items())
            session = self._open(ids) if renamed else self._session
            weights = self._allocated(saved, sources)
            weights |= {name: weight.copy() for name, (weight, _) in reverted.items()}

            def write() -> None:
                self._checkpoints, self._damage = (), f"applying {str(path)!r} did not finish"
                self._set.update(sources)
                for name, key in sources.items():
                    weights[name] = weights[name].taking(name, saved, key)
                self._session, self._ids, self._weights = session, ids, weights
                self._feeds = self._as_feeds()
                self._checkpoints, self._damage, self._set = [saved.checksum], "", set(sources)

            with self._turns.alone():
                uninterrupted(write)

    def _reverted(self, sources: Mapping[str, str]) -> dict[str, tuple[_Weight, _Ids | None]]:
        """A checkpoint leaves out the frozen weights that are the original model's."""
        names = sorted(self._set - sources.keys())
        if unknown := [name for name in names if name not in self._originals]:
            raise ValueError(
                f"it lacks {listed(unknown, 6)}, so it needs the original model's, which this "
                "replica does not have; export again from a trainer that has loaded it"
            )
        return {name: self._originals[name] for name in names}

    def _allocated(self, saved: Saved, sources: Mapping[str, str]) -> dict[str, _Weight]:
        """The weights, with room for the checkpoint's rows. Requests see none of this."""
        weights = dict(self._weights)
        for name, key in sources.items():
            if key == buffer_key(name) and name not in self._set and name not in self._originals:
                self._originals[name] = weights[name].copy(), self._ids.get(name)
            if (shape := saved.tensors[key].shape) > weights[name].shape:
                weights[name] = weights[name].with_room(shape[0])
        return weights

    def _sources(self, saved: Saved) -> dict[str, str]:
        """The tensor of the checkpoint for each weight that it has."""
        sources, scales = {}, notes.lora_scales(self._model)
        for name, buffer in self._weights.items():
            keys = [k for k in (weights_key(name), buffer_key(name)) if k in saved.tensors]
            if name in self._facts.get("slow", ()):
                keys = [state_key(name, "slow")]
                if keys[0] not in saved.tensors:
                    raise ValueError(f"it lacks the slow copy of {name!r}, which the model serves")
            for key in keys:
                shape, fixed = saved.tensors[key].shape, slice(name in self._keys, None)
                if shape[fixed] != buffer.shape[fixed] or len(shape) != len(buffer.shape):
                    raise ValueError(f"{name!r} is {shape} in it, and {buffer.shape} in the model")
                saved.check_growth(key, buffer.shape)
                check_lora_scale(name, saved.metadata, scales)
                sources[name] = key
        frozen = saved.metadata.get("base", {})
        trained = [name for group in saved.metadata["groups"] for name in group["parameters"]]
        known = {*self._weights, *self._facts.get("left_out", ())}
        if missing := [name for name in trained if name not in known]:
            raise ValueError(f"the model lacks {listed(missing, 6)}")
        base = {
            name: self._facts.get("base", {}).get(name)
            if own.bits
            else fingerprint(own.arrays()[name])
            for name, own in self._weights.items()
            if name in frozen and name not in self._set
        }
        check_base(saved.metadata, base, frozen.keys() - base.keys() | self._set)
        return sources

    def _next_ids(self, saved: Saved, sources: Mapping[str, str]) -> dict[str, _Ids]:
        sections, ids = saved.keys(), dict(self._ids)
        for name in self._weights.keys() & sections.keys() - self._keys.keys():
            raise ValueError(
                f"the rows of {name!r} belong to raw ids, which the model does not take"
            )
        for name in self._keys:
            if name in sections:
                rows = saved.tensors[sources[name]].shape[0]
                ids[name] = _changed(name, ids[name], sections[name], rows)
            elif weights_key(name) in saved.tensors:
                raise ValueError(f"it has no raw ids for {name!r}")
        return ids

    def _exported_ids(self, described: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> _Ids:
        if "nodes" in described:
            node = next(n for n in self._model.graph.node if n.name in described["nodes"])
            texts, rows = (
                helper.get_node_attr_value(node, name) for name in ("keys_strings", "values_int64s")
            )
            known = (text.decode() for text, row in zip(texts, rows, strict=True) if row >= 0)
            return _Ids(np.fromiter(known, raw.STRINGS))
        keys, rows = (arrays.pop(described[part]) for part in ("keys", "rows"))
        by_row = np.empty(int(rows.max()) + 1, raw.INTEGERS)
        by_row[rows[rows >= 0]] = keys[rows >= 0]
        return _Ids(by_row, (keys, rows))

    def _as_feeds(self) -> dict[str, Any]:
        arrays = {
            name: x for own in self._weights.values() for name, x in own.arrays(own.padded).items()
        }
        for name, own in self._ids.items():
            parts = (self._keys[name][part] for part in ("keys", "rows") if own.search)
            arrays.update(zip(parts, own.search, strict=True))
        return {name: ort.value_of(array) for name, array in arrays.items()}

    def _open(self, ids: Mapping[str, _Ids]) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        tables = {node: name for name, own in self._keys.items() for node in own.get("nodes", ())}
        for node in (node for node in model.graph.node if node.name in tables):
            del node.attribute[:]
            node.attribute.extend(encoding(ids[tables[node.name]].by_row))
        options = {"providers": ["CPUExecutionProvider"], **self._options}
        session = ort.onnxruntime().InferenceSession(model.SerializeToString(), **options)
        forks.never_free_in_a_child(session)
        return session


def _changed(name: str, old: _Ids, section: Section, size: int) -> _Ids:
    rows, ids = saved_ids(section, len(old.by_row), size)
    if ids.dtype != old.by_row.dtype and len(ids):
        raise ValueError(
            f"{name!r} has {raw.kind_of(ids.dtype)} ids in it, and the model takes "
            f"{raw.kind_of(old.by_row.dtype)}; export the model again"
        )
    count, before = section.metadata["count"], len(old.by_row)
    new = rows >= before
    new[~new] = old.by_row[rows[~new]] != ids[~new]
    if count == before and not new.any():
        return old
    by_row = np.empty(count, old.by_row.dtype)
    by_row[:before], by_row[rows] = old.by_row[:count], ids
    if not old.search:
        return _Ids(by_row)
    if old.search[0].ndim > 1:
        return _Ids(
            by_row, cuckoo.updated((old.search[0], old.search[1]), old.by_row, by_row, rows[new])
        )
    # A model of version 1 searches sorted keys, of which there is always one.
    order = by_row.argsort()
    return _Ids(by_row, (by_row[order], order) if count else (np.zeros(1, "i8"), np.full(1, -1)))


class _Turns:
    """Many readers or one writer, who goes before any further reader."""

    def __init__(self) -> None:
        self.preparing, self._door = threading.Lock(), threading.Lock()
        self._readers, self._left = set[object](), threading.Condition()

    @contextmanager
    def shared(self) -> Iterator[None]:
        reader = object()
        try:
            with self._door:
                self._readers.add(reader)
            yield
        finally:
            with self._left:
                self._readers.discard(reader)
                self._left.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door, self._left:
            self._left.wait_for(lambda: not self._readers)
            yield
