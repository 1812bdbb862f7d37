"""Reads a data set as a stream of documents: texts and conversations.

The stream depends on the content alone, not on how it was saved: line ends, a byte order mark, the form of accents,
empty rows and the other columns make no difference.
"""

import csv
import glob
import gzip
import json
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import datasets

from blockswarm.errors import SwarmError
from blockswarm_operator.control import CalibrationSettings

Conversation = list[dict[str, Any]]
Document = str | Conversation

BUILDERS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ""), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
NOT_DATA = ("readme", "license", "dataset_info", "dataset_infos")
HUB_ROWS_A_SAMPLE = 50  # a hub data set may be terabytes, so only its start is drawn from
HEADER_LINES = 20  # a title may stand above a table
ENCODING = "utf-8-sig"

_ADVICE = "save it as UTF-8 text"


def read_documents(settings: CalibrationSettings) -> Iterator[Document]:
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading a local file makes a request
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it then raises
    columns = [settings.column] if settings.column else ["messages", "text"]
    path = Path(settings.dataset)
    if path.exists():
        for file in _files(path):
            yield from _documents(str(file), _file_rows(file, columns), columns)
    elif path.is_absolute() or (path.suffix and _builder(path)):
        raise SwarmError(f"there is no file or folder {path}", "not_found")
    else:
        yield from _documents(f"the hub data set {settings.dataset}", _hub_rows(settings), columns)


def _builder(file: Path) -> str | None:
    return BUILDERS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def _files(path: Path) -> list[Path]:
    kinds = " ".join(filter(None, BUILDERS))
    if not path.is_dir():
        if not _builder(path):
            raise SwarmError(f"{path} is of no known kind; the name should end in one of {kinds}")
        return [path]
    visible = (
        file
        for file in path.rglob("*")
        if not any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
    )
    files = sorted(file for file in visible if file.is_file() and _builder(file) and file.stem.lower() not in NOT_DATA)
    if not files:
        raise SwarmError(f"{path} holds no file whose name ends in one of {kinds}")
    return files


def _hub_rows(settings: CalibrationSettings) -> Iterator[dict[str, Any]]:
    rows = datasets.load_dataset(settings.dataset, settings.subset, split=settings.split, streaming=True)
    yield from islice(rows, HUB_ROWS_A_SAMPLE * settings.samples)


def _file_rows(file: Path, columns: list[str]) -> Iterator[dict[str, Any]]:
    def load(**options: Any) -> Any:
        return datasets.load_dataset(
            builder, data_files=glob.escape(str(file)), split="train", streaming=True, **options
        )

    builder = _builder(file)
    if not file.stat().st_size:
        return
    if builder == "text":
        yield from ({columns[-1]: row["text"]} for row in load(sample_by="document", encoding=ENCODING))
    elif builder == "csv":
        # The header is read as a row, so that a longer row is an error and not an index.
        line, separator, names = _header(file, columns)
        features = datasets.Features({str(index): datasets.Value("string") for index in range(len(names))})
        options = {"skiprows": line, "sep": separator, "skipinitialspace": True, "na_filter": False}
        rows = load(column_names=list(features), features=features, encoding=ENCODING, **options)
        cells = ([*row.values()] for row in rows)
        yield from (dict(zip(names, row, strict=True)) for row in cells if row != names)
    elif builder == "json":
        try:
            yield from load(encoding=ENCODING)
        except ValueError:
            _name_broken_line(file)
            raise
    else:
        yield from load()


def _open(file: Path) -> IO[str]:
    return gzip.open(file, "rt", encoding=ENCODING) if file.suffix.lower() == ".gz" else file.open(encoding=ENCODING)


def _name_broken_line(file: Path) -> None:
    """The reader's own error gives no line."""
    with _open(file) as text:
        for number, line in enumerate(text, 1):
            try:
                json.loads(line.strip() or "{}")
            except json.JSONDecodeError as error:
                raise SwarmError(f"{file}, line {number}: {error.msg}; each line should be one JSON object") from None


def _header(file: Path, columns: list[str]) -> tuple[int, str, list[str]]:
    """The index, the separator and the cells of a table's first line that names the column."""
    with _open(file) as text:
        lines = list(islice(text, HEADER_LINES))
    for index, line in enumerate(lines):
        for separator in "\t,;|" if ".tsv" in file.name.lower() else ",;\t|":
            names = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if _column(names, columns[-1]):
                return index, separator, names
    raise SwarmError(f"{file} has no header with a column {columns[-1]!r}; name the text's column in `column`")


def _column(names: Iterable[str], wanted: str) -> str | None:
    return next((name for name in names if name.strip().lower() == wanted.strip().lower()), None)


def _documents(source: str, rows: Iterator[dict[str, Any]], columns: list[str]) -> Iterator[Document]:
    try:
        for number, row in enumerate(rows, 1):
            place = f"{source}, record {number}"
            names = [name for column in columns if (name := _column(row, column))]
            if not names:
                wanted, found = " or ".join(map(repr, columns)), ", ".join(row)
                raise SwarmError(f"{place} has no {wanted}, only {found:.200}; name the one to use in `column`")
            value = next((row[name] for name in names if row[name]), "")
            if document := _text(value, place) if isinstance(value, str) else _conversation(value, place):
                yield document
    except SwarmError:
        raise
    except UnicodeError as error:
        raise SwarmError(f"cannot read {source}: {error}; {_ADVICE}") from None
    except Exception as error:  # each reader has exceptions of its own
        cause = " ".join(str(error).split()) or type(error).__name__
        advice = "; put a text that holds the separator in double quotes" if "Expected" in cause else ""
        raise SwarmError(f"cannot read {source}: {cause:.400}{advice}") from None


def _text(text: str, place: str) -> str:
    if "\0" in text:
        raise SwarmError(f"{place} holds a zero byte, as UTF-16 and binary files do; {_ADVICE}")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())


def _conversation(value: Any, place: str) -> Conversation:
    if not (isinstance(value, list) and all(isinstance(turn, dict) and turn.get("role") for turn in value)):
        raise SwarmError(f"{place} is neither a text nor a list of messages, each with a role and a content")
    return [{"content": ""} | {key: part for key, part in turn.items() if part is not None} for turn in value]
