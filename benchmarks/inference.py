"""Times constraints, n-best lists and the posterior's quantities, in one run.

    python benchmarks/inference.py
    python benchmarks/inference.py --device cuda

Each is set against the nearest plain call of the layer and, where it has the quantity, against
torch-struct. The run stops with an error if torch-struct's results differ from ours.
"""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any

import click
import measure
import torch
from layer import make_batch
from layer_peers import Batch, layer_tasks
from measure import Call
from torch import Tensor

from crf_torch import CRF, Constraints

SIZE = (32, 128, 22)
BIO = ["O", *(f"{prefix}-{kind}" for kind in range(11) for prefix in "BI")]
PATHS = 5


def layer_for(batch: Batch) -> CRF:
    layer = CRF(batch.emissions.shape[2], batch_first=True).to(batch.emissions.device)
    ends = {"start_transitions": batch.start, "end_transitions": batch.end}
    layer.load_state_dict({"transitions": batch.transitions, **ends})
    return layer


def constraint_rows(device: torch.device) -> list[list[str]]:
    """Both layers get the same scores, and tags that keep to the scheme."""
    batch, rules = make_batch((*SIZE[:2], len(BIO)), device), Constraints.from_labels(BIO)

    def constrained(*arguments: Any, **options: Any) -> CRF:
        return CRF(*arguments, **options, constraints=rules)

    drawing = layer_for(batch)
    drawing.constraints = rules
    torch.manual_seed(0)
    batch = batch._replace(tags=drawing.sample(batch.emissions, 1)[0])
    free, bound = layer_tasks(CRF, batch), layer_tasks(constrained, batch)
    size = "x".join(map(str, batch.emissions.shape))
    return [
        against(f"BIO {task}, {size}", bound[task], f"free {task}", free[task], device)
        for task in ("loss", "decode")
    ]


def against(name: str, call: Call, base_name: str, base: Call, device: torch.device) -> list[str]:
    seconds = measure.median_seconds({"call": call, "base": base}, device, rounds=25)
    ratio = measure.format_ratio(seconds["call"] / seconds["base"])
    return [name, measure.format_seconds(seconds["call"]), base_name, ratio]


def our_calls(batch: Batch) -> dict[str, Call]:
    """With no gradient."""
    layer, emissions, mask = layer_for(batch).requires_grad_(False), batch.emissions, batch.mask
    rows, length = mask.shape
    begins = torch.arange(0, length - 3, 8, device=mask.device)
    places = torch.cartesian_prod(torch.arange(rows, device=mask.device), begins)
    spans = torch.cat([places, places[:, 1:] + 3], 1)
    return {
        "decode": lambda: layer.decode(emissions, mask),
        "marginals": lambda: layer.marginals(emissions, mask),
        "topk": lambda: layer.topk(emissions, PATHS, mask),
        "sample": lambda: layer.sample(emissions, PATHS, mask),
        "entropy": lambda: layer.entropy(emissions, mask),
        "pair_marginals": lambda: layer.pair_marginals(emissions, mask),
        "span_log_probability": lambda: layer.span_log_probability(
            emissions, batch.tags, spans, mask
        ),
    }


def partial_row(batch: Batch) -> list[str]:
    """Every other position is labelled."""
    layer, emissions = layer_for(batch), batch.emissions.detach().requires_grad_()
    allowed = torch.nn.functional.one_hot(batch.tags, layer.num_tags).bool()
    allowed[:, ::2] = True

    def loss() -> None:
        emissions.grad = None
        layer.zero_grad()
        (-layer.partial_log_likelihood(emissions, allowed, batch.mask)).backward()

    return against("partial loss", loss, "loss", layer_tasks(CRF, batch)["loss"], emissions.device)


def torch_struct_calls(batch: Batch) -> dict[str, Call]:
    """Its potentials, [B, T - 1, to, from], are made beforehand and are not timed."""
    import torch_struct

    warnings.filterwarnings("ignore", module="torch_struct")
    potentials = batch.emissions[:, 1:, :, None] + batch.transitions.T
    potentials[:, 0] += (batch.emissions[:, 0] + batch.start)[:, None]
    potentials[:, -1] += batch.end[:, None]

    def fresh() -> Any:  # a distribution keeps its results
        return torch_struct.LinearChainCRF(potentials.detach())

    def marginals() -> Tensor:
        pairs = fresh().marginals
        return torch.cat([pairs[:, :1].sum(2), pairs.sum(3)], 1)

    return {
        "marginals": marginals,
        "pair_marginals": lambda: fresh().marginals.mT,
        "entropy": lambda: fresh().entropy,
    }


def peer_rows(batch: Batch) -> list[list[str]]:
    ours, rows = our_calls(batch), []
    for name, theirs in torch_struct_calls(batch).items():
        if not torch.allclose(ours[name](), theirs(), rtol=1e-3, atol=1e-4):
            raise click.ClickException(f"{name}: torch-struct disagrees with crf_torch")
        calls = {"ours": ours[name], "theirs": theirs}
        seconds = measure.median_seconds(calls, batch.emissions.device, warm_up=False)
        times = map(measure.format_seconds, seconds.values())
        rows.append([name, *times, measure.format_ratio(seconds["theirs"] / seconds["ours"])])
    return rows


@click.command(help=__doc__.replace("\n\n    ", "\n\n\b\n    "))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
def main(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda needs a GPU, and PyTorch finds none")
    target = torch.device(device)
    batch = make_batch(SIZE, target)
    click.echo(f"{measure.describe_machine(target)}\nSize {'x'.join(map(str, SIZE))}\n")

    calls = our_calls(batch)
    rows = [*constraint_rows(target), partial_row(batch)]
    for name, call in calls.items():
        base = "decode" if name == "topk" else "marginals"
        if name not in ("decode", "marginals"):
            label = f"{name}({PATHS})" if name in ("topk", "sample") else name
            rows.append(against(label, call, base, calls[base], target))
    measure.print_table(["call", "time", "against", "cost"], rows)

    click.echo()
    if importlib.util.find_spec("torch_struct"):
        measure.print_table(["call", "crf_torch", "torch-struct", "ratio"], peer_rows(batch))
    else:
        click.echo("Leaving out torch-struct, which is not installed.")


if __name__ == "__main__":
    main()
