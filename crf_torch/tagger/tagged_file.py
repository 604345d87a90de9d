"""The work of `crf-torch tag`: a file goes in and comes out labelled, a chunk at a time."""

from collections.abc import Iterator

from crf_torch.data.chunks import each_chunk
from crf_torch.data.columns import uneven_rows
from crf_torch.data.conllu import relabelled
from crf_torch.data.files import FilePath, display_name
from crf_torch.data.formats import check_name
from crf_torch.tagger.listing import listing
from crf_torch.tagger.pipeline import Pipeline


def tagged_file(
    pipeline: Pipeline, path: FilePath, encoding: str, nbest: int | None, marginals: bool
) -> Iterator[str]:
    name, options = display_name(path), pipeline.options
    check_name(name, options.format)
    first: tuple[int, int] | None = None  # the first token's line and width
    for text, first_line in each_chunk(path, encoding):
        corpus = options.parse(text, name, first_line, pipeline.labels)
        assert corpus.lines is not None
        if corpus.tokens:
            own = int(corpus.lines[0]), len(corpus.columns)
            first = first or own
            if own[1] != first[1]:
                raise uneven_rows(name, *own, *first)
        indices = (corpus.lines - first_line).tolist()
        if nbest is not None or marginals:
            inputs = _echoed(text, indices, options.format)
            yield from listing(pipeline, corpus, inputs, nbest, marginals)
        elif options.label_column:
            yield relabelled(text, indices, pipeline.tag(corpus).cells(), options.label_column)
        else:
            pairs = zip(
                _echoed(text, indices, options.format), pipeline.tag(corpus).cells(), strict=True
            )
            rows = corpus.split([f"{cells}\t{label}\n" for cells, label in pairs])
            yield "".join("".join(sequence) + "\n" for sequence in rows)


def _echoed(text: str, indices: list[int], format: str) -> list[str]:
    """These lines, with one tab between cells."""
    if format in ("columns", "attributes"):
        text = text.replace(" ", "\t")
    while "\t\t" in text:
        text = text.replace("\t\t", "\t")
    lines = text.split("\n")
    return [lines[index].strip(" \t") for index in indices]
