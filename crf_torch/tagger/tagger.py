"""The Tagger: training, tagging and scoring from files or Python lists."""

import os

import torch

from crf_torch.data.columns import read_columns
from crf_torch.data.corpus import Corpus
from crf_torch.data.files import FilePath
from crf_torch.data.lists import Labels, Sequences, from_lists
from crf_torch.data.presets import template_file
from crf_torch.tagger.checks import usable_device
from crf_torch.tagger.fitting import OPTIONS, EpochRecord, Fitting, training_options
from crf_torch.tagger.model_file import load_model, save_model
from crf_torch.tagger.output import check_output
from crf_torch.tagger.pipeline import Pipeline
from crf_torch.tagger.scoring import Scores

Data = FilePath | Sequences


class Tagger:
    """A sequence tagger: a feature template, its attributes, the labels and a sparse CRF.

    >>> tagger = Tagger().fit([[("Ada", "B-PER"), ("sings", "O")]])
    >>> tagger.tag([["Ada", "sings"]])
    [['B-PER', 'O']]

    Data is the path of a column file, or a list of sequences. A sequence is a list of tokens, and
    a token is a string, or a tuple with a string for each column.

    `template` is a preset ("default" or "conll2000"), the path of a CRF++ template, or a
    template's text. A training option left as None takes the trainer's default for `device`.
    """

    def __init__(
        self,
        template: FilePath = "default",
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        l2: float | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if not isinstance(template, str | os.PathLike):
            raise TypeError(
                f"template must be a preset's name, a path or text, got {type(template).__name__}"
            )
        self._template = template
        self._options = training_options(
            epochs=epochs, batch_size=batch_size, lr=lr, l2=l2, seed=seed
        )
        self._device = usable_device(device)
        self._pipeline: Pipeline | None = None
        self._history: list[EpochRecord] = []
        self._inputs: list[str] = []

    def fit(
        self,
        data: Data,
        labels: Labels | None = None,
        *,
        dev: Data | None = None,
        dev_labels: Labels | None = None,
        encoding: str = "utf-8",
        progress: bool = False,
    ) -> "Tagger":
        """Trains afresh, and returns the tagger. Without `labels`, the last column is the label.

        With `dev` data, each epoch is scored and the one with the best F1 is kept. If training
        fails or is interrupted, the tagger stays as it was.
        """
        if dev is None and dev_labels is not None:
            raise ValueError("dev_labels were given without dev")
        corpus = _read(data, labels, encoding)
        held_out = None if dev is None else _read(dev, dev_labels, encoding, "dev")
        fitting = Fitting(corpus, held_out, self._template, self._options, self._device)
        fitting.run(progress)
        self._pipeline, self._history = fitting.pipeline, fitting.history
        sources = (data, dev, template_file(self._template))
        self._inputs = [os.path.abspath(s) for s in sources if isinstance(s, str | os.PathLike)]
        return self

    def tag(self, data: Data, *, encoding: str = "utf-8") -> list[list[str]]:
        """The best labels for each sequence. A label column in the data is ignored."""
        pipeline = self._fitted()
        corpus = _read(data, None, encoding)
        return corpus.split(pipeline.tag(corpus).cells())

    def evaluate(
        self, data: Data, labels: Labels | None = None, *, encoding: str = "utf-8"
    ) -> Scores:
        """Tags labelled data, and gives accuracy, precision, recall, f1 and `labels`, per type."""
        return self._fitted().evaluate(_read(data, labels, encoding))

    def save(self, path: FilePath) -> None:
        """Writes one safetensors file. It replaces a model whole, and refuses any other file."""
        pipeline = self._fitted()
        check_output(path, self._inputs)
        save_model(pipeline, path)

    @classmethod
    def load(cls, path: FilePath, *, device: torch.device | str = "cpu") -> "Tagger":
        tagger = cls(device=device)
        tagger._pipeline = pipeline = load_model(path, tagger._device)
        tagger._template = pipeline.template.text
        tagger._options = {k: v for k, v in pipeline.settings.items() if k in OPTIONS}
        return tagger

    def to(self, device: torch.device | str) -> "Tagger":
        """Moves the tagger, for tagging and for later training, and returns it."""
        self._device = usable_device(device)
        if self._pipeline is not None:
            self._pipeline.crf.to(self._device)
        return self

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def labels(self) -> list[str]:
        return list(self._fitted().labels)

    @property
    def template(self) -> str:
        """The text of the template that was used: a start for one's own."""
        return self._fitted().template.text

    @property
    def history(self) -> list[EpochRecord]:
        """Each epoch of the last `fit`: its number, loss, seconds and `dev` scores."""
        return list(self._history)

    def __repr__(self) -> str:
        if self._pipeline is None:
            return f"<Tagger: not fitted, on {self._device}>"
        pipeline = self._pipeline
        return (
            f"<Tagger: {len(pipeline.labels):,} labels, {len(pipeline.dictionary):,} attributes "
            f"from {len(pipeline.template.rules):,} U lines, on {self._device}>"
        )

    def _fitted(self) -> Pipeline:
        if self._pipeline is None:
            raise NotFittedError("this Tagger has no model yet: call fit, or use Tagger.load")
        return self._pipeline


class NotFittedError(ValueError, AttributeError):
    """Also an AttributeError, so that `hasattr` and notebooks' completion pass over properties."""


def _read(data: Data, labels: Labels | None, encoding: str, name: str = "data") -> Corpus:
    if not isinstance(data, str | os.PathLike):
        return from_lists(data, labels, name)
    if labels is not None:
        raise ValueError(f"{name} is a file, whose last column holds the labels; pass no labels")
    if isinstance(data, str) and " " in data and not os.path.exists(data):
        raise FileNotFoundError(
            f"no file is named {data[:100]!r}; to pass text, split it into tokens: [text.split()]"
        )
    return read_columns(data, encoding)
