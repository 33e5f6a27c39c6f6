"""Losses, targets, advantages and replay priorities, as pure functions."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from marl.agent import Deferred
from marl.batch import Array
from marl.errors import ArenaError
from marl.learners.common.transfers import tensor

# Without this floor, a transition whose TD error was once 0 would never be sampled again.
_LEAST_PRIORITY = 1e-6
_MAX_SHARE = 0.9


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    """One-step target, a constant; all are [batch]. `discount` is 0 only at a terminal state."""
    _require_columns(reward, discount, next_value)
    return torch.addcmul(reward, discount, next_value.detach(), value=gamma)


def n_step_target(
    reward: Tensor, discount: Tensor, next_value: Tensor, valid: Array, gamma: float, n: int
) -> Tensor:
    """Targets that add up `n` rewards, or all that a sequence has left; all are [batch, steps]."""
    one_step = td_target(reward.flatten(), discount.flatten(), next_value.flatten(), gamma)
    target = one_step = one_step.view_as(reward)
    if min(n, reward.shape[1]) == 1:
        return target
    continues = tensor(valid[:, 1:], reward.device, torch.bool)
    for _ in range(min(n, reward.shape[1]) - 1):
        longer = torch.addcmul(reward[:, :-1], discount[:, :-1], target[:, 1:], value=gamma)
        target = torch.cat([longer.where(continues, one_step[:, :-1]), one_step[:, -1:]], dim=1)
    return target


def gae(td_error: Array, continues: Array, decay: float) -> Array:
    """Generalised advantages (Schulman et al., 2016), where `decay` is gamma × lambda.

    All are [batch], with trajectories end to end: `continues[t]` says that row t + 1 follows row t.
    This solves A[t] = td_error[t] + decay × continues[t] × A[t + 1] for all rows at once. Each pass
    doubles the span that they have summed, so 1,000 moves take ten passes.
    """
    advantage = td_error.astype(np.float64)
    carry = decay * continues[:-1]
    span = 1
    while carry.any():
        advantage[:-span] += carry * advantage[span:]
        carry = carry[:-span] * carry[span:]
        span *= 2
    return advantage


def standardise(values: Array) -> Array:
    """Shifted and scaled to mean 0 and deviation 1; [batch]."""
    return np.asarray((values - values.mean()) / (values.std() + 1e-8))


def importance_weights(log_prob: Tensor, behaviour: Tensor, limit: float) -> Tensor:
    """Truncated importance ratios for off-policy correction, detached; all are [batch].

    A NaN in `behaviour` counts as probability 1, which gives a discrete action's lowest ratio.
    """
    _require_columns(log_prob, behaviour)
    return (log_prob.detach() - behaviour.nan_to_num(0.0)).exp_().clamp_(max=limit)


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over the batch of the products; both are [batch]."""
    _require_columns(values, weights)
    return torch.dot(values, weights) / len(values)


def squared_error(value: Tensor, target: Tensor) -> Tensor:
    """The mean over the batch; both are [batch]."""
    _require_columns(value, target)
    return torch.nn.functional.mse_loss(value, target)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's policy loss; both are [batch]. The ratio is of the new probability to the old."""
    _require_columns(log_ratio, advantage)
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """An estimate, never negative, of the divergence from the old policy to the new; [batch]."""
    return (log_ratio.expm1() - log_ratio).mean()


def priority(td_error: Tensor, valid: Array) -> Array:
    """Each sequence's priority for replay (Schaul et al., 2016): [batch, steps] to [batch].

    It is mostly the largest error, which a mean would wash out (Kapturowski et al., 2019).
    """
    error = np.abs(td_error.numpy(force=True)) * valid
    mean = error.sum(axis=1) / valid.sum(axis=1, dtype=error.dtype).clip(min=1)
    return np.asarray(mean + _MAX_SHARE * (error.max(axis=1) - mean) + _LEAST_PRIORITY)


def priority_weights(probabilities: Array, exponent: float) -> Array:
    """Importance weights, at most 1, for rows sampled with these probabilities; [batch].

    With the exponent 1, a weighted loss is in proportion to that of a uniform draw.
    """
    return np.asarray((probabilities.min() / probabilities) ** exponent)


def finite_metrics(losses: Mapping[str, Tensor], **known: float) -> Mapping[str, float]:
    """Scalars as floats, by `require_finite`. From a GPU they are read only when looked at."""
    with torch.no_grad():
        names, values = list(losses), torch.stack(list(losses.values()))

    def read() -> dict[str, float]:
        return require_finite(dict(zip(names, values.tolist(), strict=True)) | known)

    return read() if values.is_cpu else Deferred(read)


def require_finite(metrics: dict[str, float]) -> dict[str, float]:
    """Raises ArenaError if one is not finite."""
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise ArenaError(
                f"learning diverged: {name} is {value}. "
                "Lower lr, or scale the env's rewards down if they are huge."
            )
    return metrics


def _require_columns(first: Tensor, *others: Tensor) -> None:
    """Guards against [batch, 1] and [batch] silently broadcasting to [batch, batch]."""
    if first.ndim != 1 or any(other.shape != first.shape for other in others):
        shapes = ", ".join(str(list(column.shape)) for column in (first, *others))
        raise ValueError(f"expected tensors of one shape, [batch], not {shapes}")
