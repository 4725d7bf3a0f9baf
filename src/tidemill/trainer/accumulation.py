"""One update's gradient, from batches that come one at a time. For a lone rank.

Each objective is averaged over all the batches that it has had, as if they were one, and the objectives are added up.
An average is weighed anew with every batch, so each further objective holds a gradient of its own until the step.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.objective import Objective
from tidemill.trainer.optimizer import Gradient
from tidemill.trainer.samples import Sample
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import Update, plan_updates


class Accumulation:
    def __init__(self, trainer: Trainer, max_new_tokens: int) -> None:
        self._trainer, self._max_new_tokens = trainer, max_new_tokens
        self._weighted_sum = Objective(TrainerConfig(algorithm="sft"), is_weighted=True)
        self._gradients: dict[Objective, Gradient] = {}
        self._token_counts: dict[Objective, list[int]] = {}
        """Of each rollout so far."""

    @property
    def is_empty(self) -> bool:
        return not self._gradients

    def add(self, samples: Sequence[Sample], objective: Objective) -> dict[str, float]:
        """Returns the metrics of this batch alone. After a failure, call `clear`."""
        samples = list(samples)
        (update,) = plan_updates(samples, objective.config, self._max_new_tokens) or [{}]
        has_kl = objective.config.kl_coefficient and update
        computed = self._trainer.add_reference_logprobs(samples, [update]) if has_kl else 0
        if (share := self._count(samples, objective)) < 1:
            for values in self._gradients[objective].values():
                values.mul_(1 - share)
        metrics = self._backward(samples, {rollout: share * weight for rollout, weight in update.items()}, objective)
        metrics["computed_tokens"] += computed
        return metrics | {"loss": metrics["loss"] / share if share else 0.0}

    def add_weighted_sum(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Of the negative log-probabilities, with the advantages as weights. It is not averaged."""
        update = {sample.rollout: 1.0 for sample in samples if np.any(sample.advantage)}
        return self._backward(samples, update, self._weighted_sum)

    def step(self, learning_rate: float) -> float:
        """As `Optimizer.step`."""
        try:
            while self._gradients:
                self._trainer.optimizer.add_gradient(self._gradients.popitem()[1])
            return self._trainer.optimizer.step(learning_rate)
        finally:
            self.clear()

    def clear(self) -> None:
        self._trainer.optimizer.take_gradient()
        self._gradients, self._token_counts = {}, {}

    def _count(self, samples: Sequence[Sample], objective: Objective) -> float:
        """Add the batch to those that the objective is averaged over, and return its share of that average."""
        tokens = Counter[object]()
        for sample in samples:
            tokens[sample.rollout] += sample.trained_tokens
        self._gradients.setdefault(objective, {})
        (everything := self._token_counts.setdefault(objective, [])).extend(own := [*tokens.values()])
        weights, limit = objective.algorithm.token_weights, self._max_new_tokens
        return weights(everything, limit)[-1] / weights(own, limit)[-1] if own else 0.0

    def _backward(self, samples: Sequence[Sample], update: Update, objective: Objective) -> dict[str, float]:
        optimizer = self._trainer.optimizer
        optimizer.reserve()
        optimizer.add_gradient(self._gradients.pop(objective, {}))
        metrics = self._trainer.backward(samples, update, objective)
        self._gradients[objective] = optimizer.take_gradient()
        return metrics
