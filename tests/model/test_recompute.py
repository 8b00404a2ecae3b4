import weakref

import torch

from tailrace.model.fast.recompute import keeping_recipes, recomputable


def test_a_marked_tensor_is_freed_and_the_gradient_is_the_same():
    x, weight = torch.randn(1, 5, 4), torch.randn(3, 4, requires_grad=True)
    with keeping_recipes():
        doubled = recomputable(2 * x, lambda: 2 * x)
        storage = weakref.ref(doubled.untyped_storage())
        loss = torch.nn.functional.linear(doubled[:, 1:], weight).sum()
    del doubled
    assert storage() is None
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], 2 * x[0, 1:].sum(0).expand(3, 4))
