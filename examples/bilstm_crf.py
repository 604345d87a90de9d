"""Trains a BiLSTM-CRF with BIO constraints, and scores it by entity F1.

    python examples/bilstm_crf.py         # generated sentences, in a few seconds
    python examples/bilstm_crf.py DATA    # DATA/train.txt and DATA/test.txt, with BIO labels

It uses a GPU if there is one. benchmarks/bilstm.py measures the CRF's share of its training step.
"""

import argparse
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import conll
import torch
from conll import Sentence
from seqeval.metrics import f1_score
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from crf_torch import CRF, Constraints

BATCH_SIZE = 32


class Batch(NamedTuple):
    features: Tensor  # [batch, length, features]
    mask: Tensor  # [batch, length]
    lengths: Tensor  # [batch], on the CPU, where packing wants them
    tags: Tensor | None  # [batch, length]


def features(word: str) -> tuple[str, str, str]:
    """The word, and what still tells something of a word that training lacked."""
    shape = "9" if word[0].isdigit() else "A" if word[0].isupper() else "a"
    return f"word={word.lower()}", f"suffix={word[-3:].lower()}", f"shape={shape}"


class Vocabulary:
    """Numbers the labels, and the features seen twice or more. 0 stands for any other feature."""

    def __init__(self, sentences: list[Sentence]) -> None:
        counts = Counter(name for s in sentences for word in s.words for name in features(word))
        kept = [name for name, count in counts.items() if count > 1]
        self.ids = {name: number for number, name in enumerate(["unknown", *kept])}
        self.labels = conll.label_names(sentences)

    def batch(self, sentences: list[Sentence], device: str, *, labelled: bool = True) -> Batch:
        def pad(rows: list[list]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(device)

        ids = [[[self.ids.get(f, 0) for f in features(w)] for w in s.words] for s in sentences]
        return Batch(
            pad(ids),
            pad([[True] * len(row) for row in ids]),
            torch.tensor([len(row) for row in ids]),
            pad([list(map(self.labels.index, s.labels)) for s in sentences]) if labelled else None,
        )


def training_batches(sentences: list[Sentence], vocabulary: Vocabulary, device: str) -> list[Batch]:
    """One epoch, in random order. A batch holds sentences of like length, to save padding."""
    ordered = sorted(sentences, key=lambda sentence: len(sentence.words) + 4 * random.random())
    groups = [ordered[begin : begin + BATCH_SIZE] for begin in range(0, len(ordered), BATCH_SIZE)]
    return [vocabulary.batch(group, device) for group in random.sample(groups, len(groups))]


class BiLSTMCRF(nn.Module):
    def __init__(self, vocabulary: Vocabulary, embedding: int = 100, hidden: int = 200) -> None:
        super().__init__()
        labels = vocabulary.labels
        self.embedding = nn.Embedding(len(vocabulary.ids), embedding)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.dropout = nn.Dropout(0.3)
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True, bidirectional=True)
        self.output = nn.Linear(2 * hidden, len(labels))
        constraints = Constraints.from_labels(labels, scheme="BIO")
        self.crf = CRF(len(labels), batch_first=True, constraints=constraints)

    def forward(self, batch: Batch) -> Tensor:
        """Emission scores, [batch, length, labels]."""
        words = self.dropout(self.embedding(batch.features).sum(2))
        packed = pack_padded_sequence(words, batch.lengths, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.output(self.dropout(states))


def make_optimizer(model: BiLSTMCRF) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr=0.003, fused=True)


def train_step(model: BiLSTMCRF, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    loss = -model.crf(model(batch), batch.tags, batch.mask, reduction="mean")
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
    return loss.detach()


@torch.inference_mode()
def tag(
    model: BiLSTMCRF, vocabulary: Vocabulary, sentences: list[Sentence], device: str
) -> list[list[str]]:
    model.eval()
    paths = []
    for begin in range(0, len(sentences), BATCH_SIZE):
        batch = vocabulary.batch(sentences[begin : begin + BATCH_SIZE], device, labelled=False)
        paths += model.crf.decode(model(batch), batch.mask)
    return [[vocabulary.labels[tag] for tag in path] for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("data", nargs="?", type=Path, help="a folder with train.txt and test.txt")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, test = conll.load(options.data)
    vocabulary = Vocabulary(train)
    model = BiLSTMCRF(vocabulary, hidden=200 if options.data else 50).to(device)
    optimizer = make_optimizer(model)

    for epoch in range(1, options.epochs + 1):
        batches = training_batches(train, vocabulary, device)
        losses = torch.stack([train_step(model, optimizer, batch) for batch in batches])
        print(f"epoch {epoch}: loss {losses.mean():.3f}", flush=True)

    f1 = f1_score([sentence.labels for sentence in test], tag(model, vocabulary, test, device))
    print(f"entity F1 on {len(test):,} test sentences: {100 * f1:.2f}")
    if not options.data and f1 < 0.9:
        raise SystemExit("the model has not learned the generated sentences")


if __name__ == "__main__":
    main()
