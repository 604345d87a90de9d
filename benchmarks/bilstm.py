"""The CRF's share of a training step of examples/bilstm_crf.py, with our layer and pytorch-crf's.

    python benchmarks/bilstm.py DATA_FOLDER [--device cuda] [--steps N] [--threads N]

DATA_FOLDER holds conll2000/train.txt, or train.txt itself. Two copies of the example's network take
turns at its own step, on the same batches. The CRF's forward and backward passes are timed inside
that step, with the caches as the LSTM leaves them. Making a batch isn't counted as part of a step.
Ours enforces the BIO constraints; pytorch-crf has none. Times are means, since batches differ.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import random
import sys
import time
import warnings
from pathlib import Path

import measure
import torch
from layer_peers import OURS
from measure import format_ratio, format_seconds
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import bilstm_crf as example
import conll

WARM_UP_STEPS = 3


class Stopwatch:
    """Adds up the time in a layer's forward passes, and in their part of the backward passes."""

    def __init__(self, layer: nn.Module, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0
        layer.register_forward_pre_hook(self._start)
        layer.register_forward_hook(self._after_forward)

    def _after_forward(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self._stop()
        # Autograd runs later nodes first, so all of the layer's fall between these two hooks.
        output.register_hook(self._start)
        inputs[0].register_hook(self._stop)

    def _start(self, *_: object) -> None:
        self.seconds -= self._now()

    def _stop(self, *_: object) -> None:
        self.seconds += self._now()

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def with_pytorch_crf(model: example.BiLSTMCRF, batch: example.Batch) -> example.BiLSTMCRF:
    """A copy with the other layer, which must give our likelihoods where nothing is barred."""
    import torchcrf

    warnings.filterwarnings("ignore", module="torchcrf")
    twin = copy.deepcopy(model)
    twin.lstm.flatten_parameters()
    ours, twin.crf = twin.crf, torchcrf.CRF(model.crf.num_tags, batch_first=True)
    twin.crf.to(batch.tags.device).load_state_dict(ours.state_dict())
    ours.constraints = None
    arguments = twin(batch), batch.tags, batch.mask, "none"
    torch.testing.assert_close(twin.crf(*arguments), ours(*arguments), rtol=1e-4, atol=1e-4)
    return twin


def time_steps(
    models: dict[str, example.BiLSTMCRF], batches: list[example.Batch], device: torch.device
) -> dict[str, tuple[float, float]]:
    """For each model, the mean seconds of a step, and of the CRF within it."""
    optimizers = {name: example.make_optimizer(model) for name, model in models.items()}

    def step(name: str, batch: example.Batch) -> float:
        return measure.seconds_per_call(
            lambda: example.train_step(models[name], optimizers[name], batch), device
        )

    for name in models:
        for batch in batches[:WARM_UP_STEPS]:
            step(name, batch)
    watches = {name: Stopwatch(model.crf, device) for name, model in models.items()}
    totals = dict.fromkeys(models, 0.0)
    for batch in batches:
        for name in models:
            totals[name] += step(name, batch)
    return {n: (totals[n] / len(batches), watches[n].seconds / len(batches)) for n in models}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA_FOLDER")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=60, help="at most one epoch's; default 60")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.steps < 1 or (options.threads is not None and options.threads < 1):
        parser.error("--steps and --threads must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch finds none")
    if options.threads:
        torch.set_num_threads(options.threads)

    random.seed(0)
    torch.manual_seed(0)
    folder = options.data if (options.data / "train.txt").exists() else options.data / "conll2000"
    sentences = conll.read(folder / "train.txt")
    vocabulary = example.Vocabulary(sentences)
    batches = example.training_batches(sentences, vocabulary, options.device)[: options.steps]
    device = torch.device(options.device)
    models = {OURS: example.BiLSTMCRF(vocabulary).to(device)}
    if importlib.util.find_spec("torchcrf"):
        models["pytorch-crf"] = with_pytorch_crf(models[OURS], batches[0])
    else:
        print("Leaving out pytorch-crf: it is not installed.")

    tokens = sum(int(batch.lengths.sum()) for batch in batches) / len(batches)
    print(measure.describe_machine(device))
    print(
        f"{len(batches)} steps on {folder.name}: {example.BATCH_SIZE} sentences and {tokens:.0f} "
        f"tokens a batch, {len(vocabulary.labels)} labels, {models[OURS].lstm}\n"
    )
    times = time_steps(models, batches, device)
    measure.print_table(
        ["layer", "step", "CRF", "the rest", "CRF's share", f"step / {OURS}"],
        [
            [
                name,
                *map(format_seconds, (step, crf, step - crf)),
                f"{crf / step:.1%}",
                format_ratio(step / times[OURS][0]),
            ]
            for name, (step, crf) in times.items()
        ],
    )


if __name__ == "__main__":
    main()
