"""Trains a small BiLSTM with a CRF layer to mark spans in generated sentences.

Run it with `python examples/layer_on_a_network.py`. It uses a GPU if there is one.
"""

import random

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from crf_torch import CRF

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
NAMES = ["Jordan", "Florence", "Austin", "Victoria", "Lincoln", "Sydney"]
FILLERS = ["we", "they", "then", "today", "again", "quietly", "and", "later"]
# A name is a person or a place according to the word before it.
CUES = {"met": "PER", "thanked": "PER", "in": "LOC", "near": "LOC"}
WORDS = [*NAMES, *FILLERS, *CUES]


def generate_sentence() -> list[tuple[str, str]]:
    sentence = []
    for _ in range(random.randint(1, 3)):
        cue = random.choice(list(CUES))
        sentence += [(word, "O") for word in [*random.sample(FILLERS, random.randint(1, 2)), cue]]
        for i, name in enumerate(random.sample(NAMES, random.randint(1, 2))):
            sentence.append((name, f"{'I' if i else 'B'}-{CUES[cue]}"))
    return sentence


def generate_batch(size: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Words, tags and mask, each [batch, length]."""
    rows = [
        torch.tensor([(WORDS.index(word), LABELS.index(label)) for word, label in sentence])
        for sentence in (generate_sentence() for _ in range(size))
    ]
    words, tags = pad_sequence(rows, batch_first=True, padding_value=-100).to(device).unbind(2)
    return words.clamp(min=0), tags, tags != -100


class SpanTagger(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.output = nn.Linear(2 * width, len(LABELS))
        self.crf = CRF(len(LABELS), batch_first=True)

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        """Emission scores, [batch, length, labels]."""
        packed = pack_padded_sequence(
            self.embedding(words), mask.sum(1).cpu(), batch_first=True, enforce_sorted=False
        )
        return self.output(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = SpanTagger().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(1, 61):
        words, tags, mask = generate_batch(32, device)
        loss = model.crf.loss(model(words, mask), tags, mask)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    # Decoding sees no tags, so it needs the mask to know where each sentence ends.
    words, tags, mask = generate_batch(200, device)
    with torch.inference_mode():
        emissions = model(words, mask)
        predicted = model.crf.viterbi(emissions, mask).tags
        marginals = model.crf.marginals(emissions, mask)
    accuracy = (predicted == tags)[mask].float().mean()
    print(f"accuracy on 200 more generated sentences: {accuracy:.1%}\n")
    for t in range(int(mask[0].sum())):
        tag = int(predicted[0, t])
        print(f"{WORDS[words[0, t]]:10}{LABELS[tag]:7}{marginals[0, t, tag]:.3f}")


if __name__ == "__main__":
    main()
