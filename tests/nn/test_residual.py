import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_bio.nn import Glia
from lightning_bio.nn.convolution import BasicBlock


def create_block(in_channels, out_channels):
    def create_glia():
        return Glia(out_channels, "relu", count=torch.rand(out_channels))

    block = BasicBlock(in_channels, out_channels, create_glia)
    for module in block.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight)
            nn.init.normal_(module.bias)
    return block


def run_step(block, x, grad, mode):
    """Return the output, the gradients and the state of `block` after a step in `mode`."""
    block.train(mode != "eval")
    block.body[4].train(mode == "train")
    out = block(x)
    grads = torch.autograd.grad((out * grad).sum(), [x, *block.parameters()])
    return [out, *grads, *block.state_dict().values()]


@pytest.mark.slow
@given(
    channels=st.sampled_from([(1, 1), (1, 12), (3, 5), (7, 7), (2, 300)]),
    shape=st.sampled_from([(1, 2, 3), (4, 5, 7), (9, 6, 6)]),
    mode=st.sampled_from(["train", "eval", "frozen norm"]),
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_fused_kernel_equals_torch_in_float64(channels, shape, mode, memory_format):
    torch.manual_seed(0)
    batch_size, *image_size = shape
    block = create_block(*channels).to(memory_format=memory_format)
    reference = copy.deepcopy(block).double()
    # The second step uses the running statistics and the glia levels of the first.
    for step_mode in ("train", mode):
        x = (torch.randn(batch_size, channels[0], *image_size) + 1).requires_grad_()
        grad = torch.randn(batch_size, channels[1], *image_size)
        results = run_step(block, x, grad, step_mode)
        assert "FusedNormGlia" in results[0].grad_fn.name()
        expected_results = run_step(reference, x.double(), grad, step_mode)
        for actual, expected in zip(results, expected_results, strict=True):
            assert (actual - expected).abs().max() <= 2e-4 * max(expected.abs().max(), 1)


@pytest.mark.parametrize("path", ["body", "body.1", "body.2.activation", "shortcut.1", "body.3"])
def test_forward_hook_on_a_submodule_is_called(path):
    block = create_block(1, 4)
    calls = []
    block.get_submodule(path).register_forward_hook(lambda *_: calls.append(path))
    block(torch.randn(2, 1, 4, 4))
    assert calls == [path]


def test_nan_propagates_only_within_its_sample():
    x = torch.randn(2, 1, 4, 4)
    x[0, 0, 0, 0] = torch.nan
    out = create_block(1, 4).eval()(x)
    assert out.isnan().flatten(1).any(1).tolist() == [True, False]
