"""The built-in templates, and the choice between a preset, a file and template text."""

import os
from collections.abc import Collection, Iterable, Sequence

from crf_torch.data.corpus import Column
from crf_torch.data.files import FilePath, clean_text, display_name, read_text
from crf_torch.data.template import Template, parse_template

Window = tuple[int, ...]  # the rows that one attribute joins

_WORD_WINDOWS: list[Window] = [(-2,), (-1,), (0,), (1,), (2,), (-1, 0), (0, 1)]
_TAG_WINDOWS: list[Window] = [
    tuple(range(first, first + size)) for size in (1, 2, 3) for first in range(-2, 4 - size)
]


# A column with more distinct cells than this is taken to hold words, and not tags.
_MOST_TAGS = 256


def _read(field: str, windows: Iterable[Window]) -> list[str]:
    return ["/".join(f"%x[{row},{field}]" for row in window) for window in windows]


def _conll2000(columns: int, words: Collection[int]) -> list[str]:
    return _read("0", _WORD_WINDOWS) + _read("1", _TAG_WINDOWS)


def _default(columns: int, words: Collection[int]) -> list[str]:
    # Near an end of the sequence, these give the distance to it; elsewhere they give nothing.
    rules = _read('0|match("")', [(-20,), (20,)])
    for column in range(columns):
        rules += _word_rules(column) if column in words else _tag_rules(column)
    return rules


def _word_rules(column: int) -> list[str]:
    bare, shape = f"{column}|strip|lower", f"{column}|shape"
    first, last = f"{shape}|prefix(1)", f"{shape}|suffix(1)"
    return [
        f"%x[0,{column}]",
        *_read(f"{column}|lower", _WORD_WINDOWS),
        *_read(bare, [(-1,), (0,), (1,)]),
        *(f"%x[0,{bare}|{affix}({n})]" for affix in ("prefix", "suffix") for n in (1, 2, 3, 4)),
        *_read(shape, [*_WORD_WINDOWS, (-1, 0, 1)]),
        f"%x[-1,{last}]/%x[0,{first}]",
        f"%x[0,{last}]/%x[1,{first}]",
        f"%x[-1,{last}]/%x[0,{last}]",
    ]


def _tag_rules(column: int) -> list[str]:
    beside = [(0, -1), (0, 1), (-1, 0), (1, 0)]
    pairs = [f"%x[{word},0|lower]/%x[{tag},{column}]" for word, tag in beside]
    return _read(str(column), _TAG_WINDOWS) + pairs


# Each gives its U lines, without their names.
PRESETS = {"default": _default, "conll2000": _conll2000}


def word_columns(columns: Sequence[Column]) -> list[int]:
    """The first column, and any other with many distinct cells."""
    return [c for c, column in enumerate(columns) if c == 0 or len(column.values) > _MOST_TAGS]


def template_file(template: FilePath) -> FilePath | None:
    """The file that `template` names, or None for a preset and for template text."""
    if isinstance(template, str) and (template in PRESETS or "\n" in template or "%x[" in template):
        return None
    return template


def resolve_template(template: FilePath, columns: int, words: Collection[int] = (0,)) -> Template:
    """The template that a preset's name, a path or the text itself gives.

    Presets adapt to the number of token columns, and to which of them hold `words`.
    """
    if (path := template_file(template)) is not None:
        if path != "-" and not os.path.exists(path):
            raise ValueError(
                f"{os.fspath(path)}: no such template file or preset; "
                f"the presets are {' and '.join(PRESETS)}"
            )
        return parse_template(read_text(path, mend="save it as UTF-8"), display_name(path))
    text = os.fspath(template)
    if text not in PRESETS:
        return parse_template(clean_text(text))
    lines = [f"U{number:02}:{rule}" for number, rule in enumerate(PRESETS[text](columns, words))]
    return parse_template("\n".join([*lines, "B"]), f"preset {text}")
