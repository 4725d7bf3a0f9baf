"""`tidemill eval`: what it prints. Only the results go to standard output."""

import json
import math
import statistics

from tidemill.core.errors import InputError, RunError
from tidemill.run.evaluation.accuracy import pass_rates
from tidemill.run.evaluation.scoring import Scores, evaluate
from tidemill.run.evaluation.target import EvalTarget
from tidemill.run.inputs.sources import Source
from tidemill.run.monitor.display import Display


def show_evaluation(target: EvalTarget, samples: int | None, pass_mark: float, *, as_json: bool) -> None:
    if not math.isfinite(pass_mark):
        raise InputError(f"--pass-mark is {pass_mark}. It must be a finite number.")
    by_source = evaluate(target, samples, Display(stderr=True))
    for source in target.inputs.sources:
        _show(target, source, by_source[source.name], samples, pass_mark, as_json)


def _show(
    target: EvalTarget, source: Source, scores: Scores, samples: int | None, pass_mark: float, as_json: bool
) -> None:
    file, rollout, progress = source.train, target.inputs.config.rollout, Display(stderr=True)
    progress.failures(scores.failures, is_recorded=False)
    if not scores.rewards:
        raise RunError("No answer has a reward, so there is nothing to measure.")
    if unscored := len(file.rows) - len(scores.rewards):
        progress.warn(f"{unscored:,} of {len(file.rows):,} tasks have no reward, and are not in the results.")
    rates, truncated = pass_rates(scores.rewards, pass_mark), scores.truncated / scores.turns
    mean = statistics.fmean(map(statistics.fmean, scores.rewards))

    if as_json:
        results: dict[str, object] = {"tasks": len(scores.rewards), "unscored_tasks": unscored, "samples": samples or 1}
        results |= {"source": source.name} if source.name else {}
        passes = {f"pass@{k}": rate._asdict() for k, rate in rates.items()}
        print(json.dumps(results | {"reward": mean, "truncated": truncated, "accuracy": passes["pass@1"]} | passes))
        return
    display = Display()
    how = f"{samples} answers each at temperature {rollout.temperature:g}" if samples else "one greedy answer each"
    display.say(f"{target.title}, on {len(scores.rewards):,} tasks of {file.path}, with {how}")
    for k, rate in rates.items():
        name = "accuracy" if k == 1 else f"pass@{k}"
        display.say(f"{name:<12}{rate.value:>6.1%}   95% interval {rate.low:.1%} to {rate.high:.1%}", "bold")
    display.say(f"{'mean reward':<12}{mean:>6.3f}")
    display.say(f"{'cut off':<12}{truncated:>6.1%}   at rollout.max_new_tokens = {rollout.max_new_tokens}")
