import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_bio.nn import DendriticLinear, dendritic
from lightning_bio.nn.wiring import compute_input_order


def compute_masked_product(layer, x):
    """Return the output of `layer` for `x` by a dense product for each branch."""
    return torch.einsum("...i,uji->...uj", x, layer.dense_weight()).max(-1).values + layer.bias


def compute_output_and_gradients(function, layer, x):
    out = function(x)
    grad = torch.arange(out.numel(), dtype=out.dtype).view_as(out).cos()
    return out, torch.autograd.grad(out, [x, layer.weight, layer.bias], grad)


@contextmanager
def use_threads(thread_count):
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
@given(
    st.integers(1, 200),
    st.integers(1, 40),
    st.integers(2, 70),
    st.lists(st.integers(0, 14), max_size=2),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([1, 2]),
)
@example(600, 300, 290, [3], torch.float32, 2)  # branch indices that do not fit in a byte
@example(128, 3, 4, [300], torch.float32, 2)
@example(3, 5, 8, [9], torch.float32, 1)
def test_kernel_and_torch_code_equal_the_masked_product(
    in_features, out_features, branches, batch_shape, dtype, thread_count
):
    torch.manual_seed(in_features)
    layer = DendriticLinear(in_features, out_features, branches, dtype=dtype)
    x = torch.randn(*batch_shape, in_features, dtype=dtype, requires_grad=True)
    with use_threads(thread_count):
        actual = compute_output_and_gradients(layer, layer, x)
        assert torch.get_num_threads() == thread_count
    expected = compute_output_and_gradients(partial(compute_masked_product, layer), layer, x)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_torch_code_is_correct_across_chunks(monkeypatch):
    monkeypatch.setattr(dendritic, "_MAX_SUMS_PER_CHUNK", 40)
    layer = DendriticLinear(9, 7, 3).double()
    x = torch.randn(4, 9).double()
    assert_close(layer(x), compute_masked_product(layer, x))


def test_output_equals_a_worked_example():
    layer = DendriticLinear(4, 1, 2, seed=0)
    assert layer.order.tolist() == [[2, 1, 0, 3]]
    layer.weight.data = torch.tensor([[1.0, 2, 3, 4]])
    layer.bias.data = torch.tensor([0.5])
    assert layer(torch.tensor([[1.0, 1, 2, 1], [1, -1, -1, 1]])).tolist() == [[8.5], [5.5]]


def test_input_order_of_a_seed_never_changes():
    # SplitMix64's published outputs for seed 1234567 begin 6457…, 3203…, 9817…, 4593…, 16408….
    assert compute_input_order(1234567, 1, 5).tolist() == [[1, 3, 0, 2, 4]]
    assert compute_input_order(2**62 + 5, 2, 6).tolist() == [[5, 0, 2, 3, 4, 1], [4, 2, 5, 0, 3, 1]]


def test_branches_partition_the_inputs_evenly():
    is_on_branch = DendriticLinear(23, 50, 5).dense_weight() != 0
    assert (is_on_branch.sum(1) == 1).all()
    assert (is_on_branch.sum(2) == torch.tensor([5, 5, 5, 4, 4])).all()


def test_each_neuron_has_a_different_partition():
    is_on_branch = DendriticLinear(23, 50, 5).dense_weight() != 0
    assert len(is_on_branch.flatten(1).unique(dim=0)) == 50


def test_one_branch_equals_a_linear_layer():
    torch.manual_seed(1)
    linear = nn.Linear(9, 4)
    torch.manual_seed(1)
    layer = DendriticLinear(9, 4, 1)
    x = torch.randn(3, 9)
    assert_close(layer(x), linear(x))


def test_state_dict_has_dense_parameters_and_a_seed():
    state_dict = DendriticLinear(9, 4, 3).state_dict()
    shapes = {name: tensor.shape for name, tensor in state_dict.items()}
    assert shapes == {"weight": (4, 9), "bias": (4,), "seed": ()}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_loading_a_state_dict_restores_the_branches(device):
    layer = DendriticLinear(9, 4, 3)
    restored = DendriticLinear(9, 4, 3, device=device)
    restored.load_state_dict(layer.state_dict(), assign=device == "meta")
    x = torch.randn(3, 9)
    assert torch.equal(restored(x), layer(x))


def test_copying_and_pickling_preserve_the_branches():
    layer = DendriticLinear(9, 4, 3)
    x = torch.randn(3, 9)
    for layer_copy in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(layer_copy(x), layer(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("input_index", range(6))
def test_nan_propagates_only_within_its_sample(dtype, input_index):
    x = torch.randn(3, 6, dtype=dtype)
    x[1, input_index] = torch.nan
    out = DendriticLinear(6, 4, 3, dtype=dtype)(x)
    assert out.isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]


def test_gradients_equal_finite_differences():
    layer = DendriticLinear(7, 3, 3, bias=False).double()
    x = torch.randn(4, 7, dtype=torch.float64, requires_grad=True)

    def call_layer(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert torch.autograd.gradcheck(call_layer, (x, layer.weight))


def test_autocast_lowers_the_precision_of_only_the_output():
    layer = DendriticLinear(20, 5, 4)
    x = torch.randn(3, 20)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert layer.weight.grad.dtype == torch.float32
    assert_close(out, layer(x).bfloat16())


def test_float16_approximates_float32():
    layer = DendriticLinear(20, 5, 4)
    x = torch.randn(3, 20)
    expected = layer(x).half()
    assert_close(layer.half()(x.half()), expected, atol=1e-2, rtol=0)


@pytest.mark.slow
def test_forward_and_backward_compile_without_graph_breaks():
    layer = DendriticLinear(70, 5, 4)
    x = torch.randn(3, 70, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    expected = compute_output_and_gradients(layer, layer, x)
    assert_close(compute_output_and_gradients(compiled, layer, x), expected)


def test_concurrent_threads_can_call_the_parallel_kernel():
    layer = DendriticLinear(200, 64, 4).requires_grad_(False)
    x = torch.randn(128, 200)
    with use_threads(2), ThreadPoolExecutor(3) as pool:
        expected = layer(x)
        assert all(torch.equal(out, expected) for out in pool.map(layer, [x] * 9))


@pytest.mark.slow
def test_forked_process_can_call_the_kernel_after_a_parallel_call():
    layer = DendriticLinear(200, 64, 4).requires_grad_(False)
    x = torch.randn(128, 200)
    with use_threads(2):
        expected = layer(x)

    def check_output():
        torch.set_num_threads(1)
        assert torch.equal(layer(x), expected)

    child = multiprocessing.get_context("fork").Process(target=check_output)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_wrong_input_width_raises():
    with pytest.raises(RuntimeError, match=r"6 inputs.*\(4, 3\)"):
        DendriticLinear(6, 4, 3)(torch.zeros(4, 3))
