"""The examples' reader, and the BiLSTM benchmark. CI runs the examples themselves."""

import re

import pytest
import torch


def test_the_reader_takes_the_first_and_last_columns(script, tmp_path):
    path = tmp_path / "train.txt"
    path.write_bytes("\ufeff-DOCSTART- O\n\n#é NN B-X\r\nb\tI-X\n\t\n\nc O".encode())
    assert script("conll").read(path) == [(["#é", "b"], ["B-X", "I-X"]), (["c"], ["O"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a O\nb\n", "line 2: expected a word"), (b"\n", "no sentence"), (b"\xff O", "cannot read")],
)
def test_the_reader_names_what_is_wrong(script, tmp_path, content, message):
    (path := tmp_path / "train.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        script("conll").read(path)


@pytest.mark.slow
def test_the_stopwatch_counts_both_passes_of_the_layer_and_nothing_else(script, monkeypatch):
    clock = [0]

    class Takes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, forward, backward):
            clock[0] += forward
            ctx.backward_seconds = backward
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            clock[0] += ctx.backward_seconds
            return gradient, None, None

    class Layer(torch.nn.Module):
        def forward(self, x):
            weight = Takes.apply(torch.ones(1, requires_grad=True), 1, 2)
            return Takes.apply(x * weight, 4, 8)

    stopwatch = script("bilstm").Stopwatch(layer := Layer(), torch.device("cpu"))
    monkeypatch.setattr(stopwatch, "_now", lambda: clock[0])
    emissions = Takes.apply(torch.ones(1, requires_grad=True), 16, 32)
    Takes.apply(layer(emissions), 64, 128).backward()
    assert (stopwatch.seconds, clock[0]) == (15, 255)


@pytest.mark.slow
def test_the_benchmark_gives_a_share_for_each_layer(script, tmp_path, monkeypatch, capsys):
    (tmp_path / "train.txt").write_text("Ann B-PER\nLee I-PER\nleft O\n\nGo O\n\n" * 4)
    monkeypatch.setattr("sys.argv", ["bilstm.py", str(tmp_path)])
    script("bilstm").main()
    shares = dict(re.findall(r"^\| (\S+) .* ([\d.]+)% ", capsys.readouterr().out, re.MULTILINE))
    assert list(shares) == ["crf_torch", "pytorch-crf"]
    assert all(0 <= float(share) <= 100 for share in shares.values())
