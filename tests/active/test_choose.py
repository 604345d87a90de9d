import pytest
import torch

from crf_torch.active import choose

MARGINALS = torch.tensor(
    [
        [0.49, 0.51, 0.00],  # the smallest margin
        [0.40, 0.30, 0.30],  # the largest entropy
        [0.00, 0.00, 1.00],
        [0.10, 0.70, 0.20],
    ]
)


@pytest.mark.parametrize(
    ("strategy", "order"),
    [("margin", [0, 1, 3, 2]), ("entropy", [1, 3, 0, 2]), ("largest-margin", [2, 3, 1, 0])],
)
def test_the_order_of_each_strategy(device, strategy, order):
    marginals, unknown = MARGINALS.to(device), torch.tensor([False, True, True, True])
    assert choose(marginals, n=9, strategy=strategy).tolist() == order
    assert choose(marginals, unknown, 2, strategy=strategy).tolist() == [t for t in order if t][:2]


@pytest.mark.parametrize(
    ("marginals", "strategy"), [(MARGINALS, "random"), (torch.ones(4, 1), "margin")]
)
def test_random_choices_and_ties_are_even_and_repeat(marginals, strategy):
    def draws():
        generator, unknown = torch.Generator().manual_seed(0), torch.arange(4) != 1
        chosen = (
            choose(marginals, unknown, strategy=strategy, generator=generator) for _ in range(300)
        )
        return torch.cat(list(chosen))

    counts = draws().bincount().tolist()
    assert counts[1] == 0 and min(counts[0], *counts[2:]) > 75
    assert torch.equal(draws(), draws())


def test_nothing_to_choose():
    assert choose(MARGINALS, torch.zeros(4, dtype=torch.bool)).tolist() == []
    assert choose(MARGINALS[:0]).tolist() == choose(MARGINALS, n=0).tolist() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"marginals": MARGINALS.tolist()}, "tensor of floats, got list"),
        ({"marginals": MARGINALS[None]}, r"pass marginals\[mask\]"),
        ({"marginals": MARGINALS.log()}, "token 0 aren't probabilities"),
        ({"marginals": MARGINALS * torch.tensor([[1], [0], [1], [1]])}, "token 1 aren't"),
        ({"marginals": MARGINALS * torch.nan}, "aren't probabilities"),
        ({"unknown": torch.tensor([0, 1, 1, 0])}, "a bool for each of the 4 tokens"),
        ({"n": -1}, "n must be at least 0"),
        ({"strategy": "best"}, "strategy must be one of"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        choose(**{"marginals": MARGINALS} | arguments)
