"""Ways of differentiating a scalar function f at x, along v where they need a direction."""

import torch
from torch import func
from torch.autograd import forward_ad


def reverse_mode(order):
    def differentiate(f, x, v):
        x = x.clone().requires_grad_()
        value = f(x)
        for remaining in reversed(range(order)):
            (gradient,) = torch.autograd.grad(value, x, create_graph=remaining > 0)
            value = gradient @ v
        return gradient

    return differentiate


def dual_numbers(f, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent


def dual_numbers_without_grad(f, x, v):
    with torch.no_grad():
        return dual_numbers(f, x, v)


def dual_numbers_over_reverse(f, x, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), v)
        return forward_ad.unpack_dual(torch.autograd.grad(f(dual), dual)[0]).tangent


def dual_numbers_over_two_reverses(f, x, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), v)
        (gradient,) = torch.autograd.grad(f(dual), dual, create_graph=True)
        return forward_ad.unpack_dual(torch.autograd.grad(gradient @ v, dual)[0]).tangent


def reverse_over_dual_numbers(f, x, v):
    x, v = x.clone().requires_grad_(), v.clone().requires_grad_()
    return torch.stack(torch.autograd.grad(dual_numbers(f, x, v), (x, v)))


def reverse_over_dual_over_reverse(f, x, v):
    x = x.clone().requires_grad_()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, v)
        (gradient,) = torch.autograd.grad(f(dual), dual, create_graph=True)
        product = forward_ad.unpack_dual(gradient).tangent
    return torch.autograd.grad(product @ v, x)[0]


def dual_upstream_alone(f, x, v):
    x = x.clone().requires_grad_()
    value = f(x)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(value, x, forward_ad.make_dual(v[0].clone(), v[1]))
        return forward_ad.unpack_dual(gradient).tangent


def backward_after_the_level(f, x, v):
    x = x.clone().requires_grad_()
    with forward_ad.dual_level():
        value = f(forward_ad.make_dual(x, v))
    with forward_ad.dual_level():
        gradient, tangent = forward_ad.unpack_dual(torch.autograd.grad(value, x)[0])
        return gradient if tangent is None else gradient + tangent


def backward_twice_in_the_level(f, x, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.clone().requires_grad_(), v)
        value = f(dual)
        found = [torch.autograd.grad(value, dual, retain_graph=True)[0] for _ in range(2)]
        return torch.stack([part for each in found for part in forward_ad.unpack_dual(each)])


def batched_upstream(f, x, v):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, v[:2], is_grads_batched=True)[0]


def along(f, v):
    return lambda x: func.jvp(f, (x,), (v,))[1]


def slope(f, v):
    return lambda x: func.grad(f)(x) @ v


FIRST_ORDER = {
    "dual": dual_numbers,
    "dual_no_grad": dual_numbers_without_grad,
    "after_the_level": backward_after_the_level,
    "grad": lambda f, x, v: func.grad(f)(x),
    "vjp": lambda f, x, v: func.vjp(f, x)[1](v[0])[0],
    "jvp": lambda f, x, v: along(f, v)(x),
    "jacfwd": lambda f, x, v: func.jacfwd(f)(x),
    "vmap": lambda f, x, v: func.vmap(f)(torch.stack([x, v])),
    "vmap_of_grad": lambda f, x, v: func.vmap(func.grad(f))(torch.stack([x, v])),
}
SECOND_ORDER = {
    "second": reverse_mode(2),
    "dual_upstream": dual_upstream_alone,
    "dual_over_reverse": dual_numbers_over_reverse,
    "dual_over_reverse_twice": backward_twice_in_the_level,
    "dual_over_grad": lambda f, x, v: dual_numbers(func.grad(f), x, v),
    "reverse_over_dual": reverse_over_dual_numbers,
    "jvp_of_grad": lambda f, x, v: along(func.grad(f), v)(x),
    "grad_of_grad": lambda f, x, v: func.grad(slope(f, v))(x),
    "grad_of_jvp": lambda f, x, v: func.grad(along(f, v))(x),
    "hessian": lambda f, x, v: func.hessian(f)(x),
}
BY_REFERENCE = {
    "third": reverse_mode(3),
    "dual_over_two_reverses": dual_numbers_over_two_reverses,
    "reverse_over_dual_over_reverse": reverse_over_dual_over_reverse,
    "jvp_of_jvp": lambda f, x, v: along(along(f, v), v)(x),
    "jvp_of_grad_of_jvp": lambda f, x, v: along(func.grad(along(f, v)), v)(x),
    "jvp_of_grad_of_grad": lambda f, x, v: along(func.grad(slope(f, v)), v)(x),
    "grad_of_jvp_of_grad": lambda f, x, v: func.grad(along(slope(f, v), v))(x),
    "grad_of_grad_of_jvp": lambda f, x, v: func.grad(slope(along(f, v), v))(x),
    "jacrev": lambda f, x, v: func.jacrev(f)(x),
    "jacrev_of_grad": lambda f, x, v: func.jacrev(func.grad(f))(x),
    "batched_upstream": batched_upstream,
    "batched_tangents": lambda f, x, v: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "batched_hessian": lambda f, x, v: torch.autograd.functional.hessian(f, x, vectorize=True),
    "hvp_by_three_reverses": lambda f, x, v: torch.autograd.functional.hvp(f, x, v)[1],
}
MODES = FIRST_ORDER | SECOND_ORDER | BY_REFERENCE
