"""Has Arrow cut a CSV file into cells, a few megabytes at a time."""

import contextlib
import csv
import functools
import gzip
import io
import itertools
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from tfx_convoy import storage
from tfx_convoy.data.tables.blocks import Block, Flags, changed, flags, one_by_one
from tfx_convoy.data.tables.csv.preamble import Header, cells_in, find_header
from tfx_convoy.errors import InputError

_FIRST_LINES = 30
_BLOCK_CHARACTERS, _CHARACTERS_FOR_A_COLUMN = 1 << 20, 4 << 10
_LONGEST_ROW = 64 << 20


@contextlib.contextmanager
def open_csv(url: str, separator: str | None) -> Iterator["Parser"]:
    with storage.open_input(url) as raw:
        stream = gzip.GzipFile(fileobj=raw) if url.endswith(".gz") else raw
        try:
            yield Parser(url, io.TextIOWrapper(stream, "utf-8-sig", newline=""), separator)
        except UnicodeDecodeError:
            raise InputError(f"{url} is not UTF-8 text; save it as CSV UTF-8") from None
        except (csv.Error, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{url} cannot be read as CSV ({error}); write it again") from None


class Parser:
    def __init__(self, url: str, text: TextIO, separator: str | None) -> None:
        start = list(itertools.islice(text, _FIRST_LINES))
        while not any(map(str.strip, start)) and (line := text.readline()):
            start.append(line)
        if not (header := find_header(start, separator)):
            raise InputError(f"{url} is empty; remove it, or give it a header line and rows")
        self.header: Header = header
        self._url, self._text, self._unread = url, text, "".join(start[header.line :])
        self._line, self._places = header.line, [*map(str, range(header.width))]

    def blocks(self) -> Iterator[Block]:
        """Yield the rows that are not empty. A block's keys are only the places of its columns."""
        size = max(_BLOCK_CHARACTERS, _CHARACTERS_FOR_A_COLUMN * len(self._places))
        text = self._unread
        while text := text + (more := self._whole_rows(size, quotes=text.count('"'))):
            if (block := self._parsed(text)) is not None:
                block, text = _trimmed(block), ""
                is_filled = block.lengths[block.codes] > 0
                self._check_width(block.lines, is_filled[len(self.header.names) :])
                has_any = np.asarray(is_filled.any(0))
                yield block if has_any.all() else block.take(has_any)
            elif not more or len(text) > _LONGEST_ROW:
                raise InputError(
                    f"{self._url}, line {self._open_line}, has a quote that is never closed; "
                    "close it, or double it"
                )

    def _whole_rows(self, size: int, quotes: int) -> str:
        """Read on until the quotes are even. `_parsed` notices if a stray one has misled that."""
        pieces = [self._text.read(size) + self._text.readline()]
        quotes += pieces[0].count('"')
        while quotes % 2 and size > 0 and (line := self._text.readline()):
            pieces.append(line)
            quotes, size = quotes + line.count('"'), size - len(line)
        return "".join(pieces)

    def _parsed(self, text: str) -> Block | None:
        """Return None if the text ends inside quotes, which then swallow the empty line added."""
        ragged: dict[int, str] = {}

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged[row.number - 1] = row.text
            return "skip"

        content = (text + ("\r\n" if text[-1] in "\r\n" else "\n\n")).encode()
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=self._places
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.header.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(self._places, pa.string())
            ),
        )
        count, others = len(table) + len(ragged), [*map(self._cells_of, ragged.values())]
        fitted = [(cells + [""] * len(self._places))[: len(self._places)] for cells in others]
        columns = [column.chunks for column in table.columns]
        for chunks, added in zip(columns, zip(*fitted, strict=True), strict=False):
            chunks.append(pa.array(added, pa.string()))
        block = Block.of(self._places, [*itertools.chain(*columns)], np.arange(count))
        if ragged:
            order = np.argsort([*np.setdiff1d(np.arange(count), [*ragged]), *ragged])
            block = replace(block, codes=block.codes[:, order])
        heights = np.ones(count, np.int64)
        if '"' in text:
            heights += np.asarray(pc.count_substring(block.values, "\n"))[block.codes].sum(0)
        lines = self._line + np.cumsum(heights)
        if count - 1 in ragged or block.lengths[block.codes[:, -1]].any():
            self._open_line = lines[-1] - heights[-1] + 1
            return None
        for place, cells in zip(ragged, others, strict=True):
            if cells and (len(cells) < len(self.header.names) or any(cells[len(self._places) :])):
                raise self._misfit(lines[place], len(cells))
        self._line = int(lines[-1]) - 1
        return replace(block, lines=lines)

    def _cells_of(self, row: str) -> list[str]:
        """Read one that Arrow has set aside, as for a space before a quote or a last separator."""
        with contextlib.suppress(csv.Error):  # An open quote has made the cell too long.
            found = cells_in([*io.StringIO(row, newline="")], self.header.separator)
            return found[0][1] if found else []
        return [row]

    def _check_width(self, lines: NDArray[np.int64], past_the_names: Flags) -> None:
        if past_the_names.any():
            raise self._misfit(lines[past_the_names.any(0).argmax()], len(self._places))

    def _misfit(self, line: int, cells: int) -> InputError:
        names = self.header.names
        advice = "quote any cell that holds the separator, and remove any note or total"
        if len(names) == 1:
            advice = f"if {names[0]!r} is a title, remove its line, or else give its separator"
        return InputError(
            f"{self._url}, line {line}, has {cells} cells, and the header in line "
            f"{self.header.line} has {len(names)}; {advice}"
        )


def _trimmed(block: Block) -> Block:
    """Also give each letter one spelling, and take off quotes that stand after a space."""
    raw = block.values
    values = pc.utf8_trim_whitespace(raw)
    if (is_padded := flags(pc.starts_with(raw, " "))).any():
        is_quoted = is_padded & flags(pc.match_substring_regex(values, '(?s)^".*"$'))
        unquote = one_by_one(lambda cell: cell[1:-1].replace('""', '"').strip())
        values = changed(values, is_quoted, unquote)
    compose = one_by_one(functools.partial(unicodedata.normalize, "NFC"))
    return replace(block, values=changed(values, ~flags(pc.string_is_ascii(values)), compose))
