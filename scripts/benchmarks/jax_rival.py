"""A generation of glia MLPs in tuned JAX. Its time excludes compilation.

The first layers of all networks are one unpadded matrix product, and an epoch is one `scan`.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Timing

Array = Any  # JAX is an optional dependency, so mypy has no types for it
State = tuple[list[Array], optax.OptState, Array]
"""The parameters, Adam's moments, and each hidden unit's glia level."""

_ALPHA = 0.541
_GAMMA = 0.269
_THETA = 0.663
_ADAM = optax.adam(1e-3)


def train_generation(
    x: Array, y: Array, widths: Sequence[int], batch_size: int, epoch_count: int, val_size: int
) -> Timing:
    """Train a network for each of `widths`. The last `val_size` samples validate each epoch."""
    x = jnp.array(x)
    y = jnp.array(y, int)
    class_count = int(y.max()) + 1
    init_key, *epoch_keys = jax.random.split(jax.random.key(0), 1 + epoch_count)
    state = _init_state(init_key, widths, x.shape[1], class_count)
    train_epoch = _build_epoch(widths, batch_size, len(y) - val_size, class_count)
    jax.block_until_ready(train_epoch(state, init_key, x, y))
    start_time = time.perf_counter()
    for key in epoch_keys:
        state, accuracy = train_epoch(state, key, x, y)
    mean_accuracy = float(accuracy)  # waits for the computation
    return Timing(time.perf_counter() - start_time, mean_accuracy)


def _init_state(key: Array, widths: Sequence[int], input_count: int, class_count: int) -> State:
    unit_count = sum(widths)
    hidden_scale = input_count**-0.5
    output_scales = np.array(widths, np.float32)[:, None, None] ** -0.5
    shapes_and_scales = [
        ((input_count, unit_count), hidden_scale),
        ((unit_count,), hidden_scale),
        ((len(widths), max(widths), class_count), output_scales),
        ((len(widths), 1, class_count), output_scales),
    ]
    parameters = [
        jax.random.uniform(subkey, shape, minval=-1, maxval=1) * scale
        for subkey, (shape, scale) in zip(jax.random.split(key, 4), shapes_and_scales, strict=True)
    ]
    return parameters, _ADAM.init(parameters), jnp.zeros(unit_count)


def _build_epoch(
    widths: Sequence[int], batch_size: int, train_size: int, class_count: int
) -> Callable[[State, Array, Array, Array], tuple[State, Array]]:
    """Compile one epoch of the networks of `widths`, which returns their validation accuracy."""
    mask = np.arange(max(widths)) < np.array(widths)[:, None]  # (networks, largest width)
    unit_indices = np.where(mask, np.cumsum(mask).reshape(mask.shape) - 1, 0)

    def compute_logits(parameters: list[Array], level: Array, x: Array) -> tuple[Array, Array]:
        hidden = jax.nn.sigmoid(x @ parameters[0] + parameters[1])
        glia = jnp.where(hidden > _THETA, 1.0, _GAMMA * level)
        padded = (hidden + _ALPHA * glia).T[unit_indices] * mask[:, :, None]
        return jnp.einsum("nhb,nhc->nbc", padded, parameters[2]) + parameters[3], glia.mean(0)

    def train_step(state: State, x: Array, y: Array) -> State:
        def compute_loss(parameters: list[Array]) -> tuple[Array, Array]:
            logits, next_level = compute_logits(parameters, level, x)
            losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(y, class_count))
            return losses.mean(1).sum(), next_level

        parameters, moments, level = state
        gradients, next_level = jax.grad(compute_loss, has_aux=True)(parameters)
        updates, moments = _ADAM.update(gradients, moments)
        return optax.apply_updates(parameters, updates), moments, next_level

    @jax.jit
    def train_epoch(state: State, key: Array, x: Array, y: Array) -> tuple[State, Array]:
        def scan_step(state: State, rows: Array) -> tuple[State, None]:
            return train_step(state, x[rows], y[rows]), None

        order = jax.random.permutation(key, train_size)[: train_size // batch_size * batch_size]
        state, _ = jax.lax.scan(scan_step, state, order.reshape(-1, batch_size))
        logits, _ = compute_logits(state[0], state[2], x[train_size:])
        return state, (logits.argmax(-1) == y[train_size:]).mean()

    return train_epoch
