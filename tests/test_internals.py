"""Each private API of torch and Optuna still behaves as `internals.py` assumes."""

import numpy as np
import optuna
import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_bio import internals
from lightning_bio.kernels import unitwise


def do_nothing(*args): ...


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_module_hook_is_found(kind):
    module = nn.Linear(1, 1)
    with getattr(module, f"register_{kind}_hook")(do_nothing):
        assert internals.find_hook(module)
    assert internals.find_hook(module) is None


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_tensor_hook_is_found(method):
    parameter = nn.Parameter(torch.ones(1))
    with getattr(parameter, method)(do_nothing):
        assert internals.find_hook(parameter)
    assert internals.find_hook(parameter) is None


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward_pre"])
def test_global_module_hook_is_found(kind):
    module = nn.Linear(1, 1)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(do_nothing):
        assert internals.find_hook(module)
    assert internals.find_hook(module) is None


@pytest.mark.parametrize(
    "register_hook", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
)
def test_global_optimizer_hook_is_found(register_hook):
    with register_hook(do_nothing):
        assert internals.has_global_optimizer_hook()
    assert not internals.has_global_optimizer_hook()


def test_graph_node_gives_its_autograd_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)

    x = torch.ones(1, requires_grad=True)
    assert internals.get_autograd_function(Double.apply(x).grad_fn) is Double
    assert internals.get_autograd_function((2 * x).grad_fn) is None


def test_call_with_vmap_equals_torch_vmap():
    def function(x, weight, factor):
        return (x @ weight * factor).softmax(0), weight

    args = (torch.randn(5, 3, 4), torch.randn(4, 2), 0.5)
    axes = (1, None, None)
    expected = torch.func.vmap(function, axes)(*args)
    assert_close(internals.call_with_vmap(function, 3, args, axes), expected)


def test_functorch_is_active_only_under_vmap():
    def function(x):
        assert internals.is_functorch_active()
        return [x]

    internals.call_with_vmap(function, 2, [torch.ones(2)], [0])
    torch.func.vmap(function)(torch.ones(2))
    assert not internals.is_functorch_active()


def test_marked_tensor_can_replace_a_parameter():
    module = nn.Linear(1, 1)
    tensor = torch.ones(1)
    internals.mark_as_parameter(tensor)
    module.bias = tensor
    assert dict(module.named_parameters())["bias"] is tensor


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_product_equals_matmul():
    a = torch.randn(3, 5)
    b = torch.randn(4, 5)
    assert_close(internals.multiply_with_onednn(a, b), a @ b.T)


def test_fused_update_equals_adamw():
    grad = torch.randn(3)
    expected = torch.ones(3)
    expected.grad = grad
    torch.optim.AdamW([expected], 0.1).step()
    actual = torch.ones(3)
    state = ([torch.zeros(3)], [torch.zeros(3)], [torch.zeros(())])
    internals.apply_fused_adamw(
        [actual], [grad], state, lr=0.1, beta1=0.9, beta2=0.999, weight_decay=0.01, eps=1e-8
    )
    assert_close(actual, expected)


@pytest.mark.slow
def test_scan_carries_its_state():
    last_state, outputs = internals.scan(
        lambda total, x: (total + x, total * x), torch.ones(1), torch.arange(3.0)[:, None]
    )
    assert last_state.tolist() == [4]
    assert outputs.flatten().tolist() == [0, 1, 4]


@pytest.mark.parametrize("earlier_draw_count", [0, 1, 623, 624, 1000])
def test_kernel_dropout_continues_the_torch_random_stream(earlier_draw_count):
    if not unitwise.matches_torch_rng():
        pytest.skip("this build of torch has another generator, so dropout runs in torch")
    step_count = 4
    batch_size = 7
    layers = [(3, 0.2), (50, 0.9)]  # units and dropout rate
    torch.rand(earlier_draw_count)
    states = torch.get_rng_state().repeat(2, 1)
    masks = [np.empty((step_count, units, batch_size), np.uint8) for units, _ in layers]
    table = [
        [units, unitwise.compute_keep_threshold(rate), mask.ctypes.data]
        for (units, rate), mask in zip(layers, masks, strict=True)
    ]
    views = internals.get_mersenne_twister_views(states)
    unitwise.draw_masks(*views, np.array(table), np.array([0, 2]), step_count, batch_size)
    for step in range(step_count):
        for (units, rate), mask in zip(layers, masks, strict=True):
            expected = nn.functional.dropout(torch.ones(batch_size, units), rate).bool()
            assert np.array_equal(mask[step].T, expected.numpy())
    assert torch.equal(states[0], torch.get_rng_state())


def test_checkpoint_recomputation_has_the_sequence_number_of_the_forward_pass():
    calls = []

    def function(x):
        node = internals.get_current_autograd_node()
        calls.append((node, internals.get_sequence_number(node)))
        return x.exp()

    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    (forward_node, forward_number), (backward_node, backward_number) = calls
    assert forward_node is None
    assert backward_node is not None
    assert backward_number == forward_number


def test_saved_tensor_hooks_are_active_only_in_a_checkpoint():
    def function(x):
        assert internals.has_saved_tensor_hooks()
        return x.exp()

    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=False)
    assert not internals.has_saved_tensor_hooks()


def test_in_place_operation_changes_the_tensor_version():
    tensor = torch.ones(1)
    version = internals.get_tensor_version(tensor)
    assert internals.get_tensor_version(tensor.add_(1)) != version


def test_subclass_dispatch_can_be_disabled():
    subclass = type("Subclass", (torch.Tensor,), {})
    with internals.disable_subclass_dispatch():
        assert type(torch.ones(1).as_subclass(subclass) + 1) is torch.Tensor


def test_enqueued_trial_is_skipped_only_within_the_context():
    study = optuna.create_study()
    study.enqueue_trial({"x": 1})
    with internals.skip_enqueued_trial_lookup(study):
        assert study.ask().number == 1
    assert study.ask().number == 0


@pytest.mark.slow
def test_trial_id_reopens_a_running_trial():
    study = optuna.create_study(storage="sqlite:///study.db")  # whose ids differ from numbers
    study.ask()
    study.ask()
    assert optuna.Trial(study, internals.get_trial_id(study.trials[1])).number == 1


@pytest.mark.slow
def test_study_gives_its_rdb_storage():
    study = optuna.create_study(storage="sqlite:///study.db")
    assert internals.get_rdb_storage(study).engine.name == "sqlite"
