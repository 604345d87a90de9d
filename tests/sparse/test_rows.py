"""The bag sum, its transpose and the row update, against dense matrix products."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import Parameter

from crf_torch import SparseBatch
from crf_torch.sparse.rows import update_rows
from tests.sparse.corpora import (
    ON_CUDA_KERNELS,
    assert_close,
    bag_spread,
    bag_sum,
    design_matrix,
    random_batch,
    random_scores,
)

DTYPES = [torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("valued", [False, True])
def test_every_width_matches_the_matrix_product(device, dtype, valued):
    batch = random_batch((4, 0, 9), valued=valued)
    matrix, batch = design_matrix(batch, 30), batch.to(device)
    for width in [*range(1, 18), 22, 31, 32, 33, 41, 50, 57, 64, 65, 67, 300]:
        weight, upstream = random_scores(30, width), random_scores(13, width, seed=1)
        assert_close(bag_sum(weight.to(device, dtype), batch), matrix @ weight, dtype)
        assert_close(bag_spread(upstream.to(device, dtype), batch, 30), matrix.T @ upstream, dtype)


@pytest.mark.parametrize("hits", [1, 31, 32, 33, 64, 65, 1056, 1057, 2200])
@pytest.mark.parametrize("earlier", [0, 1, 32])
def test_a_frequent_attribute_is_summed_whole(device, hits, earlier):
    tokens = [[0] * earlier, *[[1] * (hits // 4)] * 3, [2] + [1] * (hits - hits // 4 * 3)]
    batch = SparseBatch.from_lists([tokens])
    matrix, weight, upstream = design_matrix(batch, 3), random_scores(3, 2), random_scores(5, 2)
    assert_close(bag_spread(upstream.to(device), batch.to(device), 3), matrix.T @ upstream)
    assert_close(bag_sum(weight.to(device), batch.to(device)), matrix @ weight)


@pytest.mark.parametrize("sequences", [[], [[]], [[[], []]]])
def test_a_batch_without_entries_gives_zeros(device, sequences):
    batch = SparseBatch.from_lists(sequences).to(device)
    for sparse in (False, True):
        weight = Parameter(torch.ones(3, 2, device=device))
        scores = bag_sum(weight, batch, sparse=sparse)
        scores.sum().backward()
        assert scores.shape == (batch.num_tokens, 2)
        assert not scores.any() and not weight.grad.to_dense().any()


def test_strided_inputs(device):
    batch = random_batch(valued=True)
    matrix, wide = design_matrix(batch, 30), random_scores(30, 30).to(device)
    strided = replace(batch, values=batch.values.repeat_interleave(2)[::2]).to(device)
    for weight in (wide[:, 3:8], wide[:, ::2], wide.T, wide[:1].expand(30, 30)):
        assert_close(bag_sum(weight, strided), matrix @ weight.cpu())


def test_threads_give_the_same_bits(device, backend, threads):
    if backend in ("torch", *ON_CUDA_KERNELS):
        pytest.skip("only the CPU kernels split their work over threads")
    batch = random_batch((700, 900), attributes=20_000, most=20, valued=True)
    weight, upstream = random_scores(20_000, 70), random_scores(1600, 70)
    results = []
    for count in (1, 3):
        threads(count)
        moved = weight.clone()
        update_rows(moved, torch.arange(0, 20_000, 2), weight[:10_000], None, 0.5, 0.25)
        results.append([bag_sum(weight, batch), bag_spread(upstream, batch, 20_000), moved])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 22, 70])
def test_update_rows(device, dtype, width):
    weight, gradients = random_scores(9, width), random_scores(3, width, seed=1)
    rows, scales = torch.tensor([0, 4, 8]), torch.tensor([1.0, 0.5, 0.25]).double()
    actual = weight.to(device, dtype, copy=True)
    update_rows(actual, rows.to(device), gradients.to(actual), scales.to(actual), 0.5, 1.0)
    weight[rows] = (weight[rows] * scales[:, None] - 0.5 * gradients) / 2
    assert_close(actual, weight, dtype)


def test_first_and_second_derivatives(device):
    batch = random_batch((2, 1), attributes=4, valued=True).to(device)
    weight = random_scores(4, 2).to(device).requires_grad_()

    def function(weight):
        return bag_sum(weight, batch).sin()

    assert torch.autograd.gradcheck(function, weight, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, weight, check_fwd_over_rev=True)


def test_a_row_sparse_gradient_is_differentiable(device):
    batch = random_batch(valued=True)
    matrix, weight = design_matrix(batch, 30), Parameter(random_scores(30, 3).to(device))
    loss = bag_sum(weight, batch.to(device), sparse=True).square().sum() / 2
    (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
    assert gradient.is_sparse
    (product,) = torch.autograd.grad((gradient.to_dense() * weight.detach()).sum(), weight)
    assert_close(product.to_dense(), matrix.T @ matrix @ weight.cpu())


def test_values_get_gradients(device):
    batch = random_batch((2, 1), attributes=4, valued=True).to(device)
    inputs = (random_scores(4, 2).to(device).requires_grad_(), batch.values.requires_grad_())
    assert torch.autograd.gradcheck(
        lambda weight, values: bag_sum(weight, replace(batch, values=values)),
        inputs,
        check_forward_ad=True,
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_no_tangent_is_lost(device, sparse):
    batch = random_batch(valued=True)
    matrix, batch = design_matrix(batch, 30).to(device), batch.to(device)
    weight, direction = random_scores(30, 3).to(device), random_scores(30, 3, seed=1).to(device)

    def second_derivative(product):
        def first(point):
            return torch.func.jvp(lambda w: product(w.sin()), (point,), (direction,))[1]

        return torch.func.jvp(first, (weight,), (direction,))[1]

    assert_close(
        second_derivative(lambda w: bag_sum(w, batch, sparse=sparse)),
        second_derivative(lambda w: matrix @ w),
    )
    weight = Parameter(weight)
    scores = bag_sum(weight, batch, sparse=sparse)
    with forward_ad.dual_level():  # the tangent arrives only in the backward pass
        upstream = forward_ad.make_dual(torch.ones_like(scores), matrix @ direction)
        (gradient,) = torch.autograd.grad(scores, weight, upstream)
        assert_close(forward_ad.unpack_dual(gradient).tangent, matrix.T @ matrix @ direction)


@pytest.mark.parametrize("attribute", [-1, 30, 2**31 - 1, -(2**31)])
def test_a_bad_attribute(device, backend, attribute):
    batch = SparseBatch.from_lists([[[1], [2, 3] * 40, [4]]])
    batch.attributes[1:-1:2] = attribute
    batch, weight = batch.to(device), torch.ones(30, 3, device=device)
    if backend in ON_CUDA_KERNELS:
        assert bag_sum(weight, batch).isnan().all(dim=1).tolist() == [False, True, False]
        assert bag_spread(weight[:3], batch, 30)[:, 0].tolist() == [0, 1, 0, 40, 1] + [0] * 25
        return
    message = f"attribute {attribute} of token 1 is outside 0 to 29"
    with pytest.raises(ValueError, match=message):
        bag_sum(weight, batch)
    with pytest.raises(ValueError, match=message):
        bag_spread(weight[:3], batch, 30)


@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [0, 1, 2, 9], [-5, 1, 2, 3], [0, 2**62, 2, 3]])
def test_bad_offsets(device, backend, offsets):
    good = SparseBatch.from_lists([[[0], [1], [2]]])
    batch = replace(good, token_offsets=torch.tensor(offsets)).to(device)
    weight = torch.ones(3, 2, device=device)
    if backend in ON_CUDA_KERNELS:
        assert bag_sum(weight, batch).isnan().any()
        assert torch.equal(bag_spread(weight, batch, 3), weight)
        return
    for call in (lambda: bag_sum(weight, batch), lambda: bag_spread(weight, batch, 3)):
        with pytest.raises(ValueError, match="token_offsets must rise from 0 to 3"):
            call()


@pytest.mark.parametrize("row", [-1, 3])
def test_a_bad_row_is_never_written(operators, device, backend, row):
    memory = torch.zeros(5, 2, device=device)
    arguments = (memory[1:4], torch.tensor([row], device=device), memory[:1] + 1, None, 1.0, 0.0)
    if backend in ON_CUDA_KERNELS:
        operators.update_rows(*arguments)
    else:
        with pytest.raises(ValueError, match=f"row {row} is outside 0 to 2"):
            operators.update_rows(*arguments)
    assert not memory.any()


def test_operators_check_shapes_and_dtypes(operators, device):
    batch = SparseBatch.from_lists([[[0], [1, 2]]]).to(device)
    ids, offsets, weight = batch.attributes, batch.token_offsets, torch.ones(3, 2, device=device)
    rows = torch.tensor([0, 1], device=device)
    calls = {
        "weight must be a matrix": ("bag_sum", weight[0], ids, offsets, None),
        "float32 or float64": ("bag_sum", weight.half(), ids, offsets, None),
        "attributes must have dtype": ("bag_sum", weight, ids.long(), offsets, None),
        "token_offsets must not be empty": ("bag_sum", weight, ids, offsets[:0], None),
        "values must have shape": ("bag_sum", weight, ids, offsets, weight[0]),
        "values must have dtype": ("bag_sum", weight, ids, offsets, ids.double()),
        "per_token must have 2 rows": ("bag_spread", weight, ids, offsets, None, 3),
        "rows must be from 0": ("bag_spread", weight[:2], ids, offsets, None, -1),
        "gradients must have shape": ("update_rows", weight, rows, weight, None, 1, 0),
        "scales must have shape": ("update_rows", weight, rows, weight[:2], weight[:, 0], 1, 0),
        "must be contiguous": ("update_rows", weight.T, rows, weight.T, None, 1, 0),
    }
    for message, (name, *arguments) in calls.items():
        with pytest.raises(ValueError, match=message):
            getattr(operators, name)(*arguments)
