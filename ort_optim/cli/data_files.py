"""Stream Parquet and CSV files as batches, in bounded memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ort_optim.names import listed
from ort_optim.trainer.batches import Columns

try:
    import pyarrow
    import pyarrow.compute
    import pyarrow.csv
    import pyarrow.dataset
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "reading data files needs pyarrow: pip install 'ort-optim[data]'", name=error.name
    ) from None

_CSV_BLOCK = 1 << 24  # The types of columns follow from the first so many bytes.


@dataclass(frozen=True)
class Reading:
    """How files are read.

    Attributes:
        columns: For each entry of a batch, the columns that make it.
        optional: The entries that a file may lack, since they can follow from the others.
        types: Of a CSV file's columns, as pyarrow names them.
    """

    columns: Mapping[str, Sequence[str]]
    optional: Sequence[str]
    separator: str
    types: Mapping[str, str]
    batch_size: int

    def open(self, path: Path) -> Any:
        """A file or a folder is CSV if its name says so, as in `.csv`, `.tsv.gz` or `.txt`."""
        path.stat()
        kind: Any = "parquet"
        if {".csv", ".tsv", ".txt"}.intersection(map(str.lower, path.suffixes)):
            kind = pyarrow.dataset.CsvFileFormat(
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                read_options=pyarrow.csv.ReadOptions(block_size=_CSV_BLOCK),
                convert_options=pyarrow.csv.ConvertOptions(column_types=dict(self.types)),
            )
        return pyarrow.dataset.dataset(path, format=kind, partitioning="hive")


class DataFiles:
    """The rows of some files. Each call of `batches` reads them again."""

    def __init__(self, paths: Sequence[Path], reading: Reading) -> None:
        self._reading, self._paths, self._schema = reading, paths, pyarrow.schema([])
        self._pieces: list[tuple[int, Any, int]] = []  # A file's number, some rows, and the first.
        self._sets, self._origins, self.rows = list[Any](), np.zeros((0, 2), np.int64), 0
        for number, path in enumerate(paths):
            with self._explaining(number):
                self._sets.append(dataset := reading.open(path))
                self._take_columns(dataset.schema)
                start = 0
                for fragment in dataset.get_fragments():
                    is_parquet = hasattr(fragment, "row_groups")
                    for piece in fragment.split_by_row_group() if is_parquet else [fragment]:
                        self._pieces.append((number, piece, start))
                        start += piece.count_rows()
                self.rows += start
        if not self.rows:
            raise ValueError(f"{listed([*map(str, paths)])} has no rows")

    def _take_columns(self, schema: Any) -> None:
        reading, names = self._reading, schema.names
        if len(self._sets) == 1:
            self._entries = {
                entry: own
                for entry, own in reading.columns.items()
                if entry not in reading.optional or entry in names
            }
        wanted = list(dict.fromkeys(name for own in self._entries.values() for name in own))
        for name in (name for name in wanted if names.count(name) != 1):
            advice = "--input NAME=COLUMN names another" if names[1:] else "is --separator right?"
            fault = "comes twice" if name in names else "is missing"
            raise ValueError(f"the column {name!r} {fault}; it has {listed(names, 20)}; {advice}")
        own = pyarrow.schema(map(schema.field, wanted))
        self._schema = pyarrow.unify_schemas([self._schema, own], promote_options="permissive")

    def __len__(self) -> int:
        """In batches."""
        return -(-self.rows // self._reading.batch_size)

    def batches(self, random: np.random.Generator | None, buffer: int) -> Iterator[Columns]:
        """With `random`, row groups come in any order, and rows are shuffled so many at a time."""
        size, held, origins = self._reading.batch_size, list[Any](), list[np.ndarray]()
        for table, own in self._tables(random):
            held.append(table)
            origins.append(own)
            if (count := sum(map(len, origins))) >= max(buffer if random else 0, size):
                yield from self._drained(held, origins, count - count % size, random)
        yield from self._drained(held, origins, sum(map(len, origins)), random)

    def _tables(self, random: np.random.Generator | None) -> Iterator[tuple[Any, np.ndarray]]:
        """Rows, and for each the number of its file and its own there."""
        count, names = len(self._pieces), self._schema.names
        for place in random.permutation(count).tolist() if random else range(count):
            number, piece, start = self._pieces[place]
            with self._explaining(number):
                for rows in piece.to_batches(self._sets[number].schema, columns=names):
                    own = np.arange(start, start := start + len(rows))
                    table = pyarrow.Table.from_batches([rows]).cast(self._schema)
                    yield table, np.stack([np.full_like(own, number), own], 1)

    def _drained(
        self,
        held: list[Any],
        origins: list[np.ndarray],
        count: int,
        random: np.random.Generator | None,
    ) -> Iterator[Columns]:
        """Take so many rows out of the two lists."""
        if not count:
            return
        table, own = pyarrow.concat_tables(held), np.concatenate(origins)
        if random:
            table, own = table.take(order := random.permutation(len(own))), own[order]
        held[:], origins[:] = [table.slice(count)], [own[count:]]
        for start in range(0, count, size := self._reading.batch_size):
            rows, self._origins = table.slice(start, size), own[start : start + size]
            self._latest = rows
            entries = {
                entry: rows.select(names) if names[1:] else rows[names[0]]
                for entry, names in self._entries.items()
            }
            yield Columns(entries, list(entries))
        self._origins = own[:0]

    def located(self, message: str) -> str:
        """A message on a row of the latest batch, with the row's place in its file, from 1."""

        def place(match: re.Match[str]) -> str:
            number, row = self._origins[int(match[1])].tolist()
            return f"row {row + 1} of {str(self._paths[number])!r}"

        if not len(self._origins):
            return message
        if "not finite" in message:
            message += "".join(self._infinities())
        if "no exact integer" in message:
            message += "; for hashes in a CSV file, give --column-type COLUMN=uint64"
        return re.sub(r"\brow (\d+)", place, message)

    def _infinities(self) -> Iterator[str]:
        """A clause on the first in each column of the latest batch."""
        for name, column in zip(self._schema.names, self._latest.columns, strict=True):
            if pyarrow.types.is_floating(column.type):
                row = pyarrow.compute.index(pyarrow.compute.is_inf(column), True).as_py()
                if row >= 0:
                    yield f"; column {name!r} is infinite in row {row}"

    @contextmanager
    def _explaining(self, number: int) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, ValueError) as error:
            message = str(error).rpartition("Invalid: ")[2].strip()  # Past pyarrow's wrappings.
            if column := re.search(r"In CSV column #(\d+)", message):
                name = (
                    replace(self._reading, types={})
                    .open(self._paths[number])
                    .schema.names[int(column[1])]
                )
                message = f"{message.replace(column[0], f'column {name!r}')}; see --column-type"
            elif message.startswith("CSV parse error"):
                message += "; is --separator right, and does the first line name the columns?"
            elif "multiple columns named" in message:
                message += "; the first line must name each column once"
            raise ValueError(f"{self._paths[number]}: {message}") from None


@dataclass(frozen=True)
class Epoch:
    """An epoch's batches, each with its labels, and their number for a progress bar."""

    length: int
    items: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self.items()
