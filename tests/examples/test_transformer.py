"""The CRF as a head in transformers: loading, the one mask, and Trainer's scaling of the loss."""

import copy
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow

LABELS = ["O", "B-X", "I-X"]
IDS = {label: tag for tag, label in enumerate(LABELS)}
SENTENCES = [
    (["Ann", "Lee", "left"], ["B-X", "I-X", "O"]),
    (["\u200b", "Bo", "東京", "U.S.", "go", "on"], ["O", "B-X", "I-X", "B-X", "O", "O"]),
]


@pytest.fixture
def fresh(script, tmp_path):
    """A new head on a checkpoint that has none."""
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    example = script("transformer_crf")
    sentences = [example.Sentence(*sentence) for sentence in SENTENCES]
    source = example.save_tiny_encoder(sentences, tmp_path / "encoder")
    tokenizer = example.AutoTokenizer.from_pretrained(source)
    model = example.CRFForTokenClassification.from_pretrained(
        source, id2label=dict(enumerate(LABELS)), label2id=IDS
    )
    rows = [example.encode_labelled(tokenizer, sentence, IDS) for sentence in sentences]
    return SimpleNamespace(example=example, model=model, tokenizer=tokenizer, rows=rows)


@pytest.fixture
def empty_is_nan():
    """Makes unwritten memory NaN, so that it can't pass for initial weights."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_a_fresh_head_is_initialised(empty_is_nan, fresh):
    weights = torch.cat([weight.flatten() for weight in fresh.model.crf.parameters()])
    assert weights.abs().max() <= 0.1 and len(weights.unique()) == 15
    assert fresh.model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.3)


def test_weights_and_constraints_come_back(fresh, tmp_path):
    with torch.no_grad():
        for weight in fresh.model.crf.parameters():
            weight.normal_()
        fresh.model.crf.start_transitions[IDS["I-X"]] = 100  # only the constraints stand in its way
    fresh.model.save_pretrained(tmp_path / "saved")
    reloaded = type(fresh.model).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(reloaded.state_dict(), fresh.model.state_dict(), rtol=0, atol=0)
    words = [words for words, _ in SENTENCES]
    tagged = fresh.example.tag(reloaded, fresh.tokenizer, words)
    assert tagged == fresh.example.tag(fresh.model, fresh.tokenizer, words)
    assert [len(labels) for labels in tagged] == [3, 6]
    assert all(labels[0] != "I-X" for labels in tagged)
    reloaded.crf.constraints = None
    assert all(labels[0] == "I-X" for labels in fresh.example.tag(reloaded, fresh.tokenizer, words))


def test_the_loss_is_pytorch_crfs_on_the_first_pieces_which_decoding_also_takes(fresh):
    import torchcrf

    peer = torchcrf.CRF(3, batch_first=True)
    peer.load_state_dict(fresh.model.crf.state_dict())
    peer.start_transitions.data[2] = peer.transitions.data[0, 2] = -1e4
    output = fresh.model(**fresh.example.collate(fresh.rows))
    total = 0
    for emissions, (words, labels) in zip(output.logits, SENTENCES, strict=True):
        starts = fresh.example.encode(fresh.tokenizer, words)["word_starts"]
        assert len(starts) > len(words) + 2
        first_pieces = emissions[None, starts.nonzero()[:, 0]]
        total -= peer(first_pieces, torch.tensor([[IDS[label] for label in labels]]))
        path = [LABELS[tag] for tag in peer.decode(first_pieces)[0]]
        assert fresh.example.tag(fresh.model, fresh.tokenizer, [words]) == [path]
    torch.testing.assert_close(output.loss, total / 9)


def test_accumulated_batches_take_the_step_of_one_batch(fresh, tmp_path):
    def step(size, accumulated):
        model = copy.deepcopy(fresh.model)
        arguments = fresh.example.TrainingArguments(
            str(tmp_path),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=accumulated,
            max_steps=1,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        fresh.example.Trainer(model, arguments, fresh.example.collate, fresh.rows).train()
        return model.crf.transitions - fresh.model.crf.transitions

    whole = step(2, 1)
    assert whole.abs().max() > 0.01
    torch.testing.assert_close(step(1, 2), whole)


def test_a_sentence_too_long_for_the_encoder_is_refused(fresh):
    with pytest.raises(ValueError, match="has 602 pieces, and the model takes 512"):
        fresh.example.encode(fresh.tokenizer, ["a"] * 600)
