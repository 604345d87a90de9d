"""torch.compile: one graph for every batch size, length and backend, forward and backward."""

import copy
from functools import cache

import pytest
import torch

from crf_torch import _native
from crf_torch import functional as F
from tests.compile.models import (
    EveryMethod,
    K,
    assert_same,
    make_batch,
    make_layer,
    seeded,
    with_gradients,
)

# The first shape's sizes differ from all others in the batch, or PyTorch would tie them together.
SHAPES = [(6, 4), (2, 3), (5, 5)]


@pytest.fixture(scope="module", autouse=True)
def fresh_compiler():
    """A cached graph would hold the backward of an older library."""
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
    torch.compiler.reset()


def compiled_once(function, backend="aot_eager"):
    """After its first call it raises where it would compile again."""
    compiled, calls = torch.compile(function, fullgraph=True, dynamic=True, backend=backend), []

    def call(*arguments):
        with torch.compiler.set_stance("fail_on_recompile" if calls else "default"):
            calls.append(None)
            return compiled(*arguments)

    return call


@cache
def every_method(device):
    model = EveryMethod(make_layer()).to(device)
    model(*make_batch(2, 2, device))  # which puts the constraints on the device
    return model, compiled_once(model)


@cache
def plain_loss(device):
    layer = make_layer(constrained=False, batch_first=False).to(device)
    return layer, compiled_once(lambda *batch: layer.loss(*batch, reduction="token_mean"))


def test_every_method_under_constraints(device):
    model, compiled = every_method(device)
    for shape in SHAPES:
        batch = make_batch(*shape, device)
        assert_same(with_gradients(compiled, model, batch), with_gradients(model, model, batch))


def test_the_number_of_samples_may_vary():
    layer, emissions = make_layer(), torch.zeros(2, 3, K)
    compiled = compiled_once(lambda n: layer.sample(emissions, n))
    for n in (4, 7):
        assert torch.equal(seeded(compiled, n), seeded(layer.sample, emissions, n))


def test_a_time_major_loss_without_constraints(device):
    layer, compiled = plain_loss(device)
    for shape in SHAPES:
        batch = make_batch(*shape, device, batch_first=False)[:3]
        expected = with_gradients(lambda *x: layer.loss(*x, "token_mean"), layer, batch)
        assert_same(with_gradients(compiled, layer, batch), expected)


def test_a_loss_and_its_gradient_take_one_pass(monkeypatch):
    layer, compiled = plain_loss(torch.device("cpu"))
    batch = make_batch(*SHAPES[0], batch_first=False)[:3]
    with _native.use_backend("native"):
        operator, passes = _native.operators("chain", "cpu").forward_backward, []
        kernel = operator.default
        monkeypatch.setattr(operator, "default", lambda *x: passes.append(x) or kernel(*x))
        with_gradients(compiled, layer, batch)
    assert len(passes) == 1


def assert_names_bad_tags(compiled):
    batch = make_batch(*SHAPES[0])
    batch.mask[1], batch.emissions.data[1] = True, 0
    batch.tags[1] = torch.tensor([0, 3, 2, 0])
    with pytest.raises(ValueError) as caught:
        compiled(*batch)
    assert """position 2 of sequence 1: the transition 'B-é' -> 'I-"a"\\n'""" in str(caught.value)
    batch.tags[1, 2] = K
    with pytest.raises(ValueError, match="tag 5 at position 2 of sequence 1"):
        compiled(*batch)


def test_bad_tags_are_named():
    assert_names_bad_tags(every_method(torch.device("cpu"))[1])


def test_decode_breaks_the_graph_and_is_right():
    layer, (emissions, _, mask, *_) = make_layer(), make_batch(3, 4)
    compiled = torch.compile(lambda x: layer.decode(x * 2, mask), backend="eager")
    assert compiled(emissions) == layer.decode(emissions * 2, mask)


@pytest.mark.slow
def test_a_transition_for_each_position():
    def results(emissions, transitions, tags, mask):
        scores = emissions, transitions, None, None, mask
        likelihood = F.log_likelihood(emissions, tags, transitions, mask=mask)
        return likelihood, F.marginals(*scores), F.viterbi(*scores)

    compiled = compiled_once(results)
    for sequences, length in [(7, 4), (2, 3), (5, 9)]:
        emissions, tags, mask, *_ = make_batch(sequences, length)
        scores = torch.nn.ParameterList([torch.randn(sequences, length - 1, K, K)])
        actual, expected = (  # * 1, because a parameter's shape is never dynamic
            with_gradients(function, scores, (emissions, scores[0] * 1, tags, mask))
            for function in (compiled, results)
        )
        assert_same(actual, expected)


@pytest.mark.slow
def test_per_sample_gradients_inside_a_graph():
    layer = make_layer()

    def likelihood(parameters, *sample):
        return torch.func.functional_call(layer, parameters, tuple(each[None] for each in sample))

    gradients = torch.vmap(torch.func.grad(likelihood), (None, 0, 0, 0))
    compiled = torch.compile(gradients, fullgraph=True, backend="aot_eager")
    arguments = dict(layer.named_parameters()), *make_batch(3, 4)[:3]
    assert_same(compiled(*arguments), gradients(*arguments))


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.crf = torch.nn.Linear(K, K), make_layer()

    def forward(self, features, tags, mask, *_):
        with torch.autocast("cpu", torch.bfloat16):
            emissions = self.encoder(features.nan_to_num())
            return self.crf.loss(emissions, tags, mask), self.crf.viterbi(emissions, mask)


@pytest.mark.slow
def test_inductor_under_autocast():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Tagger()
    twin, compiled = copy.deepcopy(model), compiled_once(model, "inductor")
    # Probing for vector instructions, and precompiling headers, would take most of the time.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        for shape in SHAPES:
            batch = make_batch(*shape)
            (loss, best), gradients = with_gradients(compiled, model, batch)
            expected, expected_gradients = with_gradients(twin, twin, batch)
            assert_same((loss, best), expected)
            torch.testing.assert_close(gradients, expected_gradients, rtol=0.02, atol=0.02)
        assert_names_bad_tags(compiled)
