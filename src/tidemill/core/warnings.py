"""Warnings that arise in a runner. Metrics are all that reaches the driver, so each is a metric with the value 0."""

from collections.abc import Iterable

SCORE_IN_SUM, TEXT_IN_LOG_EXTRA = "warnings/score_in_sum", "warnings/text_in_log_extra"
_IGNORED_FIELD = "warnings/ignored_field/"
_TEXTS = {
    SCORE_IN_SUM: 'A reward function or agent returned a dict with "score", and the reward is the sum of all its '
    'entries. If "score" alone is the reward, name it "reward". If the sum is meant, add that as "reward".',
    TEXT_IN_LOG_EXTRA: "A reward function gave log_extra values that are not numbers. They are not recorded.",
}


def ignored_fields(names: Iterable[str]) -> dict[str, float]:
    """For what a request has asked of the prompt, to no effect."""
    return {_IGNORED_FIELD + name[:60]: 0.0 for name in names}


def warnings_among(metrics: Iterable[str]) -> dict[str, str]:
    """Each warning's text, by its name. A part of a weighted reward has put its label before that."""
    names = ("".join(metric.partition("warnings/")[1:]) for metric in metrics)
    return {name: text for name in names if (text := _text(name))}


def _text(name: str) -> str | None:
    if name.startswith(_IGNORED_FIELD):
        return f'A request has "{name.removeprefix(_IGNORED_FIELD)}", which has no effect on this model\'s prompt.'
    return _TEXTS.get(name)
