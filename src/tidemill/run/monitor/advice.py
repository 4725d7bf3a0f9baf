"""Signs that a run won't learn, each with what to try. It reads only the metrics and the stored config. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from tidemill.core import numbers
from tidemill.core.warnings import warnings_among

Line = Mapping[str, Any]
Config = Mapping[str, Any]

_RECENT_STEPS = 3
# Once a run has learnt something, a few steps without spread are chance.
_LATER_STEPS_WITHOUT_SPREAD = 10
_COLLAPSED_ENTROPY, _COLLAPSED_SHARE = 0.05, 0.1
_LARGEST_GAP = {"float32": 0.005, "rounded": 0.05, "stale": 0.25}


def leak_warning(rows: int, of: int, first: str) -> str:
    return (
        f"{rows:,} of {of:,} held-out tasks are also in the training file (the first is {first}), so the held-out "
        "reward will flatter the model. Remove them from one of the files."
    )


def signs(config: Config, history: Sequence[Line]) -> dict[str, str]:
    """The warnings that the latest steps call for, by kind."""
    steps = [line for line in history if line["step"]]
    found = warnings_among(dict.fromkeys(chain.from_iterable(history)))
    if config["train"]["algorithm"] == "sft" or len(steps) < min(_RECENT_STEPS, config["train"]["steps"]):
        return found
    checks = (_no_spread, _collapse, _cut_off, _disagreement, _no_verdicts, _sampled_twice)
    return found | {check.__name__: text for check in checks for text in check(config, steps)}


def signs_in_a_trial(config: Config, line: Line, *, is_sampled: bool) -> list[str]:
    """The warnings that one batch calls for, outside a run."""
    checks = (_no_spread, _cut_off, _no_verdicts) if is_sampled else ()
    return [*warnings_among(line).values(), *(text for check in checks for text in check(config, [line]))]


class Adviser:
    """Warns of each kind of sign once."""

    def __init__(self, config: Config, history: Sequence[Line], warn: Callable[[str], None]) -> None:
        self._config, self._history, self._warn = config, list(history), warn
        self._said: set[str] = set()

    def step(self, line: Line) -> None:
        while self._history and self._history[-1]["step"] >= line["step"]:
            self._history.pop()
        self._history.append(line)
        del self._history[1 + _RECENT_STEPS : -10 * _LATER_STEPS_WITHOUT_SPREAD]  # which no sign looks at
        for kind, text in signs(self._config, self._history).items():
            if kind not in self._said:
                self._said.add(kind)
                self._warn(text)


def _no_spread(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    def has_none(line: Line) -> bool:
        tasks = config["train"]["tasks_per_step"] + line.get("rollout/replacements", 0)
        return line.get("rollout/groups_without_spread", 0) >= max(1, tasks - line.get("rollout/failed_tasks", 0))

    recent = steps[-_LATER_STEPS_WITHOUT_SPREAD:]
    if config["train"]["algorithm"] == "distill" or not all(map(has_none, recent)):
        return
    reward = _mean(recent, "reward/mean") or 0
    harder = "If that is full marks, the model has learnt these tasks: give it harder ones."
    easier = "examples in data.messages, partial credit, easier tasks or a supervised warm start"
    yield (
        f"No group has any spread {_in(recent)}: each task's answers all get the same reward, {reward:.2f} on average, "
        f"so nothing is learnt. {f'{harder} If not, try' if reward > 0 else 'Try'} {easier}."
    )


def _collapse(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    first, recent = steps[:_RECENT_STEPS], steps[-_RECENT_STEPS:]
    before, now = _mean(first, "train/entropy"), _mean(recent, "train/entropy")
    if before and now is not None and now < min(_COLLAPSED_ENTROPY, _COLLAPSED_SHARE * before):
        yield (
            f"Entropy has collapsed, from {before:.2f} to {now:.3f} {_in(recent)}: the model hardly explores any more. "
            "If the reward has stopped short, try a lower train.learning_rate, a higher rollout.temperature, or a "
            "train.kl_coefficient."
        )


def _cut_off(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    recent = steps[-_RECENT_STEPS:]
    if config["train"]["algorithm"] != "distill" and (share := _mean(recent, "rollout/truncated") or 0) > 0.5:
        yield (
            f"Most answers are cut off: {share:.0%} {_in(recent)}. They are scored as they stand. Raise "
            f"rollout.max_new_tokens from {config['rollout']['max_new_tokens']}, set rollout.stop, or ask for brevity."
        )


def _no_verdicts(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    recent = steps[-_RECENT_STEPS:]
    keys = [key for key in recent[-1] if key.startswith("reward/parts/") and key.endswith("/unreadable")]
    if (share := max((_mean(recent, key) or 0 for key in keys), default=0)) > 0.2:
        yield (
            f"The judge has given no verdict on {share:.0%} of the answers {_in(recent)}, which are left out. "
            "Raise its max_new_tokens, or take a larger judge."
        )


def _disagreement(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    recent, model = steps[-_RECENT_STEPS:], config["model"]
    is_exact = model["dtype"] == "float32" or (model["dtype"], model["device"]) == ("auto", "cpu")
    kind = "stale" if _mean(recent, "train/max_staleness") else "float32" if is_exact else "rounded"
    if (gap := _mean(recent, "train/logprob_gap") or 0) > _LARGEST_GAP[kind]:
        fix = "Lower train.max_staleness or train.learning_rate."
        if kind != "stale":
            fix = "Check that a server has the same model, and that a workflow returns the ids that were sampled"
            fix += "." if is_exact else ', or try model.dtype = "float32".'
        yield (
            f"The sampler and the trainer disagree: their log-probabilities differ by {gap:.3f} a token {_in(recent)}, "
            f"where under {_LARGEST_GAP[kind]} is usual. {fix}"
        )


def _sampled_twice(config: Config, steps: Sequence[Line]) -> Iterator[str]:
    recent = steps[-10:]
    if len(recent) == 10 and (share := _mean(recent, "rollout/resampled_groups") or 0) > 0.1:
        yield (
            f"{share:.0%} of the groups {_in(recent)} were sampled twice: they had finished with no token within "
            "train.max_staleness, as after a slow reward. Raise that, or turn train.take_ready off."
        )


def _mean(steps: Sequence[Line], key: str) -> float | None:
    values = [line[key] for line in steps if line.get(key) is not None]
    return numbers.mean(values) if values else None


def _in(steps: Sequence[Line]) -> str:
    if "step" not in steps[0]:
        return "in this trial"
    return f"in steps {steps[0]['step']} to {steps[-1]['step']}" if steps[1:] else f"in step {steps[0]['step']}"
