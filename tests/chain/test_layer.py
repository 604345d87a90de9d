"""The public layer and functions against the oracles, and the layer as a PyTorch module."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from crf_torch import CRF
from crf_torch import functional as F

from . import contract
from .contract import Inputs, assert_close, both_transitions
from .problems import random_problem

PARAMETERS = {"transitions": "transitions", "start": "start_transitions", "end": "end_transitions"}


def layer_for(problem, device, batch_first=True):
    layer = CRF(problem.emissions.shape[2], batch_first).to(device, problem.transitions.dtype)
    layer.load_state_dict({PARAMETERS[name]: getattr(problem, name) for name in PARAMETERS})
    return layer


def gradients_of(layer, emissions):
    found = {name: getattr(layer, PARAMETERS[name]).grad for name in PARAMETERS}
    return {"emissions": emissions.grad, **found}


@both_transitions
def test_functions(device, per_position):
    problem = random_problem(4, 5, 3, per_position=per_position)
    scores = [score.to(device) for score in problem.scores.values()]
    mask, tags = problem.mask.to(device), problem.tags.to(device)
    tolerance = contract.value_tolerance(problem)
    assert_close(F.log_partition(*scores, mask), problem.log_z, tolerance, "log Z")
    assert_close(F.marginals(*scores, mask), problem.marginals, tolerance, "marginals")
    likelihood = F.log_likelihood(scores[0], tags, *scores[1:], mask)
    assert_close(likelihood, problem.log_likelihood, tolerance, "likelihood")
    best = F.viterbi(*scores, mask)
    assert best.tags.tolist() == problem.best_tags.tolist()
    assert_close(best.scores, problem.path_scores(problem.best_tags), tolerance, "scores")


def test_functions_take_keywords_and_need_no_optional_argument(device):
    for boundaries, mask in (((), "none"), (("end",), "holes")):
        problem = random_problem(3, 4, 3, boundaries=boundaries, mask=mask)
        given = {name: score.to(device) for name, score in problem.scores.items()}
        given |= {} if problem.mask is None else {"mask": problem.mask.to(device)}
        likelihood = F.log_likelihood(tags=problem.tags.to(device), **given)
        assert_close(likelihood, problem.log_likelihood, 1e-5, "likelihood")
        assert_close(F.log_partition(**given), problem.log_z, 1e-5, "log Z")
        assert_close(F.marginals(**given), problem.marginals, 1e-5, "marginals")
        assert F.viterbi(**given).tags.tolist() == problem.best_tags.tolist()


@pytest.mark.parametrize("layout", ["batch_first", "time_major"])
def test_methods(device, layout):
    problem = random_problem(5, 4, 3)
    layer, inputs = (
        layer_for(problem, device, layout == "batch_first"),
        Inputs(problem, device, layout),
    )
    emissions, tags, mask = inputs.chain.emissions, inputs.tags, inputs.chain.mask
    likelihood, tolerance = problem.log_likelihood, contract.value_tolerance(problem)

    assert_close(layer(emissions, tags, mask), likelihood.sum(), tolerance, "forward")
    assert_close(layer.loss(emissions, tags, mask), -likelihood.mean(), tolerance, "loss")
    for reduction, expected in {
        "none": likelihood,
        "sum": likelihood.sum(),
        "token_mean": likelihood.sum() / problem.mask.sum(),
    }.items():
        assert_close(layer.loss(emissions, tags, mask, reduction), -expected, tolerance, reduction)
    assert_close(layer.log_partition(emissions, mask), problem.log_z, tolerance, "log Z")
    marginals = inputs.padded(layer.marginals(emissions, mask), 0)
    assert_close(marginals, problem.marginals, tolerance, "marginals")

    best = layer.viterbi(emissions, mask)
    assert best._fields == ("tags", "scores")
    assert inputs.padded(best.tags, -100).tolist() == problem.best_tags.tolist()
    assert_close(best.scores, problem.path_scores(problem.best_tags), tolerance, "scores")
    assert layer.decode(emissions, mask) == [list(s.best_path) for s in problem.solutions]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(2, 0), (0, 3)])
def test_decoding_nothing(device, batch, length, batch_first):
    shape = (batch, length) if batch_first else (length, batch)
    layer = CRF(3, batch_first).to(device)
    assert layer.decode(torch.zeros(*shape, 3, device=device)) == [[]] * batch


def test_repeated_backward_passes_add_up(device):
    problem = random_problem(4, 5, 3)
    layer, inputs = layer_for(problem, device), Inputs(problem, device)
    loss = layer.loss(inputs.chain.emissions, inputs.tags, inputs.chain.mask, "sum")
    loss.backward(retain_graph=True)
    (2 * loss).backward(retain_graph=True)
    loss.backward()
    weights = torch.full((4,), -4.0).double()
    actual = gradients_of(layer, inputs.chain.emissions)
    contract.assert_gradients(
        problem, actual, problem.likelihood_gradients(weights), weights, "sum"
    )


def test_a_loss_can_be_scaled_in_place(device):
    problem = random_problem(4, 5, 3)
    layer, inputs = layer_for(problem, device), Inputs(problem, device)
    loss = layer.loss(inputs.chain.emissions, inputs.tags, inputs.chain.mask)
    loss /= 2
    loss.backward()
    weights = torch.full((4,), -1 / 8).double()
    actual = gradients_of(layer, inputs.chain.emissions)
    contract.assert_gradients(
        problem, actual, problem.likelihood_gradients(weights), weights, "loss"
    )


def test_autocast_changes_nothing(device):
    problem = random_problem(3, 40, 9)
    with torch.autocast(device.type, torch.bfloat16):
        contract.check(problem, device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_no_graph_and_no_tensor(device, mode):
    problem = random_problem(3, 4, 3)
    layer, references = layer_for(problem, device), []
    for _ in range(3):
        with mode():
            emissions = problem.emissions.to(device, copy=True)
            mask, tags = problem.mask.to(device), problem.tags.to(device)
            results = [
                layer.marginals(emissions, mask),
                layer.log_partition(emissions, mask),
                layer(emissions, tags, mask, "none"),
                layer.viterbi(emissions, mask).scores,
            ]
        assert_close(results[0], problem.marginals, 1e-5, "marginals")
        assert_close(results[2], problem.log_likelihood, 1e-5, "likelihood")
        assert not any(result.requires_grad for result in results)
        references += map(weakref.ref, [emissions, *results])
    del emissions, results
    assert all(reference() is None for reference in references)
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_a_graph_is_freed_without_the_cycle_collector(device):
    layer = CRF(3, batch_first=True).to(device)
    tags = torch.zeros(2, 4, dtype=torch.int64, device=device)
    calls = [layer.marginals, layer.log_partition, lambda emissions: layer.loss(emissions, tags)]
    gc.disable()
    try:
        for call in calls:
            emissions = torch.zeros(2, 4, 3, device=device, requires_grad=True)
            reference = weakref.ref(emissions)
            call(emissions)
            del emissions
            assert reference() is None
    finally:
        gc.enable()


@contract.kernels_only
def test_backward_keeps_nothing_the_size_of_all_edges(device):
    inputs, saved = Inputs(random_problem(4, 6, 33), device), []
    layer = CRF(33, batch_first=True).to(device)

    def record(tensor):
        saved.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        layer.loss(inputs.chain.emissions, inputs.tags, inputs.chain.mask).backward()
    assert 0 < sum(saved) < 4 * (4 * 6 * 33 + 33 * 33)


def test_a_used_layer_can_be_copied_and_pickled(device):
    problem = random_problem(3, 4, 3)
    layer, emissions = layer_for(problem, device), problem.emissions.to(device)
    expected = layer.decode(emissions, problem.mask.to(device))
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert clone.decode(emissions, problem.mask.to(device)) == expected


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_step_may_mix_the_loss_and_decode():
    layer = CRF(5, batch_first=True)
    emissions = torch.randn(2, 7, 5, requires_grad=True)
    tags = torch.randint(5, (2, 7))

    def step(emissions):
        return layer.loss(emissions * 2, tags), layer.decode(emissions)

    (loss, paths), (expected, expected_paths) = (
        torch.compile(step, backend="eager")(emissions),
        step(emissions),
    )
    assert paths == expected_paths
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, emissions) for v in (loss, expected)))


def test_transitions_get_a_zero_gradient_at_length_one(device):
    layer = CRF(3).to(device)
    emissions = torch.randn(1, 2, 3, device=device)
    for value in (layer.log_partition(emissions), layer.marginals(emissions)[..., 0]):
        (gradient,) = torch.autograd.grad(value.sum(), layer.transitions, create_graph=True)
        assert gradient.count_nonzero() == 0


def test_editing_viterbi_tags_leaves_the_gradient_of_the_scores(device):
    emissions = torch.randn(4, 2, 3, device=device, requires_grad=True)
    tags, scores = CRF(3).to(device).viterbi(emissions)
    expected = torch.nn.functional.one_hot(tags, 3).float()
    tags.zero_()
    scores.sum().backward()
    assert torch.equal(emissions.grad, expected)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_refuses_another_length():
    layer = CRF(3, batch_first=True)
    traced = torch.jit.trace(layer, (torch.randn(2, 5, 3), torch.randint(3, (2, 5))))
    inputs = torch.randn(4, 5, 3), torch.randint(3, (4, 5))
    torch.testing.assert_close(traced(*inputs), layer(*inputs))
    with pytest.raises(RuntimeError, match="shape"):
        traced(torch.randn(2, 9, 3), torch.randint(3, (2, 9)))
