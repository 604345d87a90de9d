"""Quick refusals: a device that isn't there, and data that can't be what was meant."""

import warnings

import numpy as np
import torch

from crf_torch.chain.inputs import MAX_LABELS
from crf_torch.data.attributes import UNKNOWN_LABEL
from crf_torch.data.columns import CONLLU_MEND, CONLLU_WIDTH, NO_COMMAS
from crf_torch.data.corpus import Bags, Corpus
from crf_torch.memory import format_bytes
from crf_torch.tagger.schemes import check_scheme
from crf_torch.tagger.scoring import stray_labels

_MOST_TITLE_LINES = 10
_HEADER_CELLS = (
    {"word", "words", "token", "tokens", "form", "text"},
    {"label", "labels", "tag", "tags", "ner", "pos", "chunk", "class"},
)


def usable_device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"unknown device {str(name)!r}; use cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {device} isn't available: this PyTorch ({torch.__version__}) sees "
            f"{torch.cuda.device_count()} GPUs; use device cpu"
        )
    return device


def check_training_data(corpus: Corpus, scheme: str | None = None) -> None:
    if corpus.tokens == 0:
        raise ValueError(f"{corpus.name} has no tokens to train on")
    if corpus.bags is not None:
        _check_bags(corpus, corpus.bags)
    elif len(corpus.columns) < 2:
        mend = "pass labels, or make each token a tuple that ends with its label"
        if corpus.lines is not None:
            mend = f"put the label last, after a space or tab {NO_COMMAS}"
        raise ValueError(
            f"{corpus.locate(0)}: 1 column, but training needs a token and a label; {mend}"
        )
    _check_label_count(corpus)
    if corpus.lines is not None and not corpus.is_continuation:
        _check_layout(corpus)
    check_scheme(corpus, scheme)
    labels = corpus.columns[-1]
    if strays := stray_labels(labels.values):
        token = int(np.argmax(labels.numbers == labels.values.index(strays[0])))
        warnings.warn(
            f"{corpus.locate(token)}: the label {strays[0][:40]!r} is neither O nor a chunk label "
            "like the others; correct it, unless it is meant as a label of its own",
            stacklevel=2,
        )


def _check_bags(corpus: Corpus, bags: Bags) -> None:
    if not corpus.columns:
        raise ValueError(f"{corpus.name} has no labels; lists of attributes need labels= as well")
    if len(bags.numbers) == 0 and not corpus.is_continuation:
        mend = "give each token a list of strings"
        if corpus.lines is not None:
            mend = f"put them after the label, between tabs {NO_COMMAS}"
        raise ValueError(f"{corpus.name}: no token has attributes; {mend}")


def _check_layout(corpus: Corpus) -> None:
    """Catches spreadsheet exports, which would otherwise read as tokens."""
    words, labels = corpus.columns[0], corpus.columns[-1]
    word, label = words.values[words.numbers[0]], labels.values[labels.numbers[0]]
    named = label.lower() in _HEADER_CELLS[1]
    named &= corpus.bags is not None or word.lower() in _HEADER_CELLS[0]
    if named and np.count_nonzero(labels.numbers == labels.numbers[0]) == 1:
        raise ValueError(f"{corpus.locate(0)}: a header, which data files don't have; delete it")
    if len(corpus.columns) == CONLLU_WIDTH and _are_word_numbers(corpus):
        raise ValueError(
            f"{corpus.locate(0)}: ten columns, the first a word's number; {CONLLU_MEND}"
        )
    if labels.values == [UNKNOWN_LABEL]:
        raise ValueError(f"{corpus.name}: every label is _; training needs the true labels")
    if corpus.tokens > 1 and any(all(c.endswith(mark) for c in words.values) for mark in ",;"):
        raise ValueError(
            f"{corpus.locate(0)}: every line's first cell ends in {word[-1]!r}; separate the cells "
            f"with spaces or tabs alone {NO_COMMAS}"
        )
    if all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in labels.values):
        raise ValueError(
            f"{corpus.locate(0)}: every label is in quotation marks, which are text in a data "
            "file; save it without quoting"
        )
    # Lines of attributes have any width, so nothing else shows that a title isn't a token.
    if (
        corpus.bags is not None
        and corpus.tokens > 100
        and labels.numbers[0] not in labels.numbers[_MOST_TITLE_LINES:]
    ):
        warnings.warn(
            f"{corpus.locate(0)}: the label {label[:40]!r} is only at the top of the file; "
            "if that is a title or a comment, delete it",
            stacklevel=2,
        )
    if corpus.sequences == 1 and corpus.tokens > 1000:
        warnings.warn(
            f"{corpus.name} is one sequence of {corpus.tokens:,} tokens, which trains poorly; "
            "put a blank line between sequences",
            stacklevel=2,
        )


def _are_word_numbers(corpus: Corpus) -> bool:
    """Whether the first column counts each sequence's tokens, and the last looks like MISC."""
    numbers, last = corpus.columns[0], corpus.columns[-1]
    starts = {numbers.values[each][:2] for each in numbers.numbers[corpus.sequence_offsets[:-1]]}
    return starts <= {"1", "1-"} and all(cell == "_" or "=" in cell for cell in last.values)


def _check_label_count(corpus: Corpus) -> None:
    *inputs, labels = corpus.columns
    count = len(labels.values)
    examples = ", ".join(repr(label[:20]) for label in labels.values[:3])
    place = "last" if corpus.bags is None else "first"
    problem = f"{corpus.name}: the {place} column has {count:,} distinct labels ({examples}, ...)"
    mend = f"if those are words, move the label to the {place} column"
    # Words are many, outnumber the values of the other columns, and are often seen only once.
    vocabularies = [len(column.values) for column in inputs]
    if corpus.bags is not None:
        vocabularies = [len(corpus.bags.names)]
    seen_once = np.count_nonzero(np.bincount(labels.numbers) == 1)
    like_words = count > max(100, *vocabularies) and 3 * seen_once > count
    # A real label set can have a long tail too, but then some other column holds the words.
    if count > MAX_LABELS or (like_words and count > max(1000, 10 * max(vocabularies))):
        reason = "many seen once and over ten times the values of any other column"
        if count > MAX_LABELS:
            reason = f"over the limit of {MAX_LABELS:,}"
        least = format_bytes(4 * count * (count + sum(vocabularies)))
        raise ValueError(f"{problem}, {reason}, whose weights would take {least} or more; {mend}")
    if like_words:
        warnings.warn(f"{problem}, many seen once; {mend}", stacklevel=2)
