"""A gradient that is zero, and no error, where there is nothing to differentiate."""

import torch
from torch import Tensor


def derivative(
    total: Tensor, u: Tensor, create_graph: bool = False, keep_graph: bool = False
) -> Tensor:
    """The gradient of a scalar, which is zero if the scalar does not depend on `u`."""
    if not total.requires_grad:
        return torch.zeros_like(u)
    keep_graph |= create_graph
    return torch.autograd.grad(total, u, None, keep_graph, create_graph, materialize_grads=True)[0]
