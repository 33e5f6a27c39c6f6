import numpy as np
import pytest
import torch

from marl.learners.common.networks import MLP
from marl.learners.common.optimisers import Adam, TargetNetwork


def network(seed=0):
    return MLP([3, 8, 2], torch.tanh, np.random.default_rng(seed))


def flat(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize(("weight_decay", "max_grad_norm"), [(0, None), (0.1, 0.5), (0.1, 1e3)])
def test_adam_takes_the_steps_that_torchs_takes(weight_decay, max_grad_norm):
    ours, theirs = network(), network()
    optimiser = Adam(ours, 0.01, weight_decay=weight_decay, max_grad_norm=max_grad_norm)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=weight_decay)
    for inputs in torch.randn(20, 5, 3, generator=torch.Generator().manual_seed(0)):
        optimiser.minimise(ours(inputs).square().sum())
        reference.zero_grad()
        theirs(inputs).square().sum().backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm)
        reference.step()
    torch.testing.assert_close(flat(ours), flat(theirs))


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
def test_adam_follows_a_gradient_that_is_a_broadcast_view(max_grad_norm):
    layer = network().output
    Adam(layer, 0.01, max_grad_norm=max_grad_norm).minimise(layer.weight.sum() + layer.bias.sum())
    torch.testing.assert_close(flat(layer), flat(network().output) - 0.01)


def test_adam_clips_the_gradients_of_several_dtypes_together():
    layers = torch.nn.ModuleList([network().output, network().output.double()])
    Adam(layers, 0.01, max_grad_norm=1.0).minimise(sum(p.sum() for p in layers.parameters()))
    gradient = torch.cat([p.grad.flatten() for p in layers.parameters()])
    assert gradient.tolist() == pytest.approx([1 / 6] * 36)
    torch.testing.assert_close(flat(layers[1]), flat(network().output).double() - 0.01)


def test_adams_kernel_is_given_one_dtype_at_a_time_as_a_gpu_requires(monkeypatch):
    kernel, given = torch._fused_adam_, []

    def spy(*lists, **options):
        given.append({each.dtype for tensors in lists[:4] for each in tensors})
        kernel(*lists, **options)

    monkeypatch.setattr(torch, "_fused_adam_", spy)
    layers = torch.nn.ModuleList([network().output, network().output.bfloat16(), network().output])
    Adam(layers, 0.01).minimise(sum(p.sum() for p in layers.parameters()))
    assert given == [{torch.float32}, {torch.bfloat16}]


def test_a_target_follows_weights_that_have_moved_in_memory():
    """A network moves them if it sets `weight.data`, or calls `flatten_parameters` on a GPU."""
    leader = network()
    target = TargetNetwork(leader)
    leader.output.weight.data = 2 * leader.output.weight.data
    target.polyak_update(1.0)
    assert torch.equal(flat(target.network), flat(leader))


def test_a_target_moves_only_when_told_and_only_by_tau():
    leader = network()
    target, start = TargetNetwork(leader), flat(leader)
    leader.load_state_dict(network(seed=1).state_dict())
    assert torch.equal(flat(target.network), start)
    target.polyak_update(0.25)
    torch.testing.assert_close(flat(target.network), 0.75 * start + 0.25 * flat(leader))
    assert not target.network(torch.ones(1, 3)).requires_grad
