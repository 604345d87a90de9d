"""Watches which operators see a whole model."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargeTensorUses(TorchDispatchMode):
    """Names the operators that take or give a dense tensor of at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        for leaf in tree_leaves((arguments, result)):
            if isinstance(leaf, torch.Tensor) and not leaf.is_sparse and leaf.numel() >= self.size:
                self.names.add(operator.overloadpacket.__name__)
        return result
