"""Decodes delimited text files (TSV, CSV and similar) and splits them into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings

from kgc_ray.errors import InputError
from kgc_ray.io.formulas import unescape_formulas
from kgc_ray.io.options import (
    DEFAULT_READ_OPTIONS,
    MAX_IN_MEMORY_BYTES,
    MAX_LINE_CHARACTERS,
    MAX_STREAMED_BYTES,
    ReadOptions,
)
from kgc_ray.io.rows import Rows, check_memory, trim_cells

_BLOCK_BYTES = 2**22  # maximum size of one read
_SAMPLE_CHARACTERS = 65_536  # maximum text from which the separator is detected
_SAMPLE_LINES = 50  # maximum lines of that text
_COMMENT_LINES = re.compile(r"\A(?:[#%!].*\n)+")  # as in SNAP, KONECT, SSSOM and GAF files
_FULLY_QUOTED = r'^"(?:[^"]|"")*"$'
_UNCLOSED_QUOTE = r'^"(?:[^"]|"")*$'
_ENCODING_REMEDY = "Save the file as UTF-8, or give --encoding the one that it was saved in, such as"

Block = tuple[pa.ListArray, np.ndarray]  # each row's cells, and its line number


def read_bytes(path: Path, max_bytes: int) -> Iterator[bytes]:
    """Yield the content of `path` in blocks, decompressed by its suffix. Raises `InputError` above `max_bytes`."""
    try:
        file_size, bytes_read = path.stat().st_size, 0
        with pa.input_stream(str(path)) as stream:
            while max(file_size, bytes_read) <= max_bytes:
                if not (block := stream.read(_BLOCK_BYTES)):
                    return
                bytes_read += len(block)
                yield block
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}. Check its name, and that it was copied whole.") from None
    raise InputError(
        f"{path} is over the limit of {max_bytes / 2**30:g} GiB for such a file. Split it into a directory of parts."
    )


def read_prefix(path: Path) -> bytes:
    """Return the first decompressed block of `path`, without a UTF-8 byte-order mark or leading whitespace."""
    return next(read_bytes(path, MAX_STREAMED_BYTES), b"").removeprefix(b"\xef\xbb\xbf").lstrip()


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Return the decoded content of `path`, with line endings normalized."""
    return "".join(text for _, text in _decode_blocks(path, encoding, MAX_IN_MEMORY_BYTES))


def read_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield (first line number, text) for blocks of whole lines. A block ends outside quotes where possible."""
    first_line, buffer = 1, ""
    for line, text in _decode_blocks(path, encoding, MAX_STREAMED_BYTES):
        buffer += text
        end = buffer.rfind("\n") + 1
        if len(buffer) - end > MAX_LINE_CHARACTERS:
            line += text.count("\n")
            raise InputError(
                f"{path}, line {line}: it is over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Put each row on its own line."
            )
        if len(buffer) >= _BLOCK_BYTES // 4 and end:
            cut, quote_count = end, buffer.count('"', 0, end)
            # An odd quote count means that `cut` is inside a quoted cell: move it back a line at a time.
            while (
                quote_count % 2
                and end - cut < _BLOCK_BYTES // 16
                and (previous_end := buffer.rfind("\n", 0, cut - 1) + 1)
            ):
                cut, quote_count = previous_end, quote_count - buffer.count('"', previous_end, cut)
            cut = end if quote_count % 2 else cut
            yield first_line, buffer[:cut]
            first_line, buffer = first_line + buffer.count("\n", 0, cut), buffer[cut:]
    yield first_line, buffer


def _decode_blocks(path: Path, encoding: str, max_bytes: int) -> Iterator[tuple[int, str]]:
    """Yield (first line number, text) for each decoded block of `path`."""
    line = 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for decoded in webencodings.iter_decode(read_bytes(path, max_bytes), encoding, "strict")[0]:
            text = newlines.decode(decoded)
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(f"{path}, line {line}: this is not text. {_ENCODING_REMEDY} utf-16le.")
            yield line, text
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        remedy = f"{_ENCODING_REMEDY} windows-1252 for Western European text or shift_jis for Japanese."
        raise InputError(f"{path}, line {line}: this is not {error.encoding} text. {remedy}") from None
    yield line, newlines.decode("", final=True)


def read_rows(path: Path, options: ReadOptions = DEFAULT_READ_OPTIONS) -> Rows:
    """Return the rows of `path`. The separator is `options.separator`, or is detected: tab, comma, semicolon or bar."""
    lines = read_lines(path, options.encoding)
    _, first_block = next(lines)
    if declared := re.match(r'"?sep=(.)"?\n', first_block):  # Excel's separator declaration
        first_block = first_block[declared.end() - 1 :]
    body = _COMMENT_LINES.sub("", first_block, count=1)
    separator = options.separator or (declared[1] if declared else detect_separator(body or first_block))
    first_block = _blank_comments(first_block, body, separator)
    blocks: list[Block] = []
    row_count = cell_bytes = 0
    for first_line, text in chain([(1, first_block)], lines):
        cells, line_numbers = _split_block(path, text, separator, first_line)
        cells, line_numbers = trim_cells(path, cells, line_numbers)
        row_count, cell_bytes = row_count + len(cells), cell_bytes + cells.nbytes
        if blocks:
            check_memory(path, row_count, cell_bytes)
        blocks.append(
            (
                pa.ListArray.from_arrays(cells.offsets, unescape_formulas(cells.values)) if "'" in text else cells,
                line_numbers,
            )
        )
    return Rows.from_blocks(path, blocks)


def _blank_comments(text: str, body: str, separator: str) -> str:
    """Return `text` with empty lines in place of the comments above `body`, which is the rest of `text`.

    A line such as `#python,used by,Ann` or `#head,tail` is a row or a header, and so are the lines below it.
    """
    separator_count = body[:_SAMPLE_CHARACTERS].lstrip().partition("\n")[0].count(separator)
    lines = text[: len(text) - len(body)].split("\n") if body.strip() and separator_count else []
    for index, line in enumerate(lines):
        if (
            line.count(separator) == separator_count
            or (separator in line and not line.lstrip("#%!").startswith(" "))
            or not line
        ):
            return "\n" * index + "\n".join(lines[index:]) + body
    return text


def detect_separator(text: str) -> str:
    """Return the separator that the first lines of `text` use most consistently; a tab if they have none."""
    unquoted = re.sub(r'"[^"]*"', "", text[:_SAMPLE_CHARACTERS])
    lines = [line for line in unquoted.split("\n")[:_SAMPLE_LINES] if line]

    def count_consistent_lines(separator: str) -> int:
        """Return the largest number of lines with the same nonzero count of `separator`."""
        return max(Counter(filter(None, (line.count(separator) for line in lines))).values(), default=0)

    best_separator = max(",;|", key=count_consistent_lines)
    return "\t" if sum("\t" in line for line in lines) >= count_consistent_lines(best_separator) else best_separator


def _split_block(path: Path, text: str, separator: str, first_line: int) -> Block:
    if '"' in text and separator != "\t":
        return _split_quoted(path, text, separator, first_line)
    cells = pc.split_pattern(pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values, separator)
    lines = np.arange(first_line, first_line + len(cells), dtype=np.int32)
    if '"' not in text:
        return cells, lines
    # In TSV, a quote is a literal character unless it encloses a whole cell, as spreadsheets write it.
    values = pc.utf8_trim_whitespace(cells.values)
    if pc.any(pc.match_substring_regex(values, _UNCLOSED_QUOTE)).as_py() and (
        quoted := _try_multiline_quotes(path, text, first_line, cells)
    ):
        return quoted
    unquoted = pc.replace_substring(pc.utf8_slice_codeunits(values, 1, -1), '""', '"')
    return pa.ListArray.from_arrays(
        cells.offsets, pc.if_else(pc.match_substring_regex(values, _FULLY_QUOTED), unquoted, values)
    ), lines


def _try_multiline_quotes(path: Path, text: str, first_line: int, literal_cells: pa.ListArray) -> Block | None:
    """Parse TSV with quotes that may enclose tabs and line breaks.

    Returns None unless that gives fewer rows with an irregular cell count than `literal_cells` has.
    """
    try:
        quoted = _split_quoted(path, text, "\t", first_line)
    except InputError:
        return None

    def count_irregular_rows(cells: pa.ListArray) -> int:
        is_blank = np.asarray(pc.equal(pc.utf8_trim_whitespace(pc.binary_join(cells, "")), ""))
        counts = np.bincount(np.diff(cells.offsets)[~is_blank])
        return int(counts.sum() - counts.max())

    return quoted if count_irregular_rows(quoted[0]) < count_irregular_rows(literal_cells) else None


def _split_quoted(path: Path, text: str, separator: str, first_line: int) -> Block:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    rows, lines = [], [first_line]
    try:
        for row in reader:
            rows.append(row)
            lines.append(first_line + reader.line_num)
    except csv.Error as error:
        remedy = "Close the quote, double any inside a cell, and put nothing after a closing one."
        raise InputError(f"{path}, line {lines[-1]}: {error}. {remedy}") from None
    return pa.array(rows, pa.list_(pa.string())), np.array(lines[:-1], np.int32)
