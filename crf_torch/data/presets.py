"""The built-in templates, and the choice between a preset, a file and template text."""

import os
from collections.abc import Callable, Iterable

from crf_torch.data.files import FilePath, display_name, read_text
from crf_torch.data.template import Template, parse_template

Window = tuple[int, ...]  # the rows that one attribute joins

_WORD_WINDOWS: list[Window] = [(-2,), (-1,), (0,), (1,), (2,), (-1, 0), (0, 1)]
_TAG_WINDOWS: list[Window] = [
    tuple(range(first, first + size)) for size in (1, 2, 3) for first in range(-2, 4 - size)
]


def _read(field: str, windows: Iterable[Window]) -> list[str]:
    return ["/".join(f"%x[{row},{field}]" for row in window) for window in windows]


def _conll2000(columns: int) -> list[str]:
    return _read("0", _WORD_WINDOWS) + _read("1", _TAG_WINDOWS)


def _default(columns: int) -> list[str]:
    rules = ["bias", "%x[0,0]", *_read("0|lower", _WORD_WINDOWS)]
    for column in range(1, columns):
        rules += _read(str(column), _TAG_WINDOWS)
    return rules


# Each takes the number of token columns, and gives its U lines without their names.
PRESETS: dict[str, Callable[[int], list[str]]] = {"default": _default, "conll2000": _conll2000}


def template_file(template: FilePath) -> FilePath | None:
    """The file that `template` names, or None for a preset and for template text."""
    if isinstance(template, str) and (template in PRESETS or "\n" in template or "%x[" in template):
        return None
    return template


def resolve_template(template: FilePath, columns: int) -> Template:
    """The template that a preset's name, a path or the text itself gives, for these columns."""
    if (path := template_file(template)) is not None:
        if path != "-" and not os.path.exists(path):
            raise ValueError(
                f"{os.fspath(path)}: no such template file or preset; "
                f"the presets are {' and '.join(PRESETS)}"
            )
        return parse_template(read_text(path, mend="save it as UTF-8"), display_name(path))
    text = os.fspath(template)
    if text not in PRESETS:
        return parse_template(text)
    lines = [f"U{number:02}:{rule}" for number, rule in enumerate(PRESETS[text](columns))]
    return parse_template("\n".join([*lines, "B"]), f"preset {text}")
