"""The formats of data files, by name."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from crf_torch.data.attributes import format_attributes, parse_attributes
from crf_torch.data.columns import format_columns, parse_columns
from crf_torch.data.corpus import Corpus
from crf_torch.data.files import FilePath, display_name, read_text

_CONLLU_TO_COLUMNS = r"""awk -F'\t' '/^[0-9]+\t/ {gsub(/ /, "_"); print $2, $4} /^\r?$/'"""


class Format(NamedTuple):
    parse: Callable[[str, str, int], Corpus]
    write: Callable[[Corpus], Iterator[str]]
    has_template: bool  # otherwise the file holds the attributes themselves


FORMATS = {
    "columns": Format(parse_columns, format_columns, has_template=True),
    "attributes": Format(parse_attributes, format_attributes, has_template=False),
}


def read_corpus(path: FilePath, format: str = "columns", encoding: str = "utf-8") -> Corpus:
    name = display_name(path)
    if name.lower().endswith((".conllu", ".conllu.gz")):
        raise ValueError(
            f"{name}: CoNLL-U is not supported; make a column file of it, for words and UPOS tags "
            f"with: gzip -dcf FILE | {_CONLLU_TO_COLUMNS} > columns.txt"
        )
    return parse_corpus(read_text(path, encoding), name, format)


def parse_corpus(text: str, name: str, format: str = "columns", first_line: int = 1) -> Corpus:
    """`text` is as `clean_text` gives it, and starts at line `first_line` of the file `name`."""
    return replace(FORMATS[format].parse(text, name, first_line), is_continuation=first_line > 1)
