"""Which errors count as one cause, and what heads it."""

import json
import traceback

import pytest

from tidemill.dashboard.ledger import LedgerSummary
from tidemill.rollout.results import timeout_message


def text_of(function, *arguments):
    with pytest.raises(Exception) as raised:
        function(*arguments)
    return "".join(traceback.format_exception(raised.value))


def check(row):
    raise ValueError(f"row {row} is bad\n[SQL: SELECT 1]\n(Background at a page)")


def check_again(row):
    raise ValueError(f"row {row} is bad")


def translate(row):
    try:
        check(row)
    except ValueError as error:
        raise KeyError("gold") from error


def gather(row):
    try:
        check(row)
    except ValueError as error:
        raise ExceptionGroup("several", [error]) from None


def parse(is_first):
    if is_first:
        json.loads("")
    json.loads("")


def causes_of(errors):
    ledger = LedgerSummary()
    for row, error in enumerate(errors):
        ledger.add({"task": f"train/{row}", "row": row, "step": 1, "outcome": "failed", "error": error})
    return list(ledger.causes.values())


@pytest.mark.parametrize(
    ("errors", "causes"),
    [
        ([text_of(check, row) for row in (1, 22, "two words")], [(3, "ValueError: row … is bad")]),
        ([text_of(check, 1), text_of(check_again, 1)], [(1, "ValueError: row 1 is bad")] * 2),
        ([text_of(check, 1), text_of(gather, 1)], [(2, "ValueError: row 1 is bad")]),
        ([f"The reward function failed:\n{text_of(translate, 1)}"], [(1, "KeyError: 'gold'")]),
        (
            [text_of(parse, True), text_of(parse, False)],
            [(1, "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)")] * 2,
        ),
        ([timeout_message(limit, "") for limit in (3, 4.5)], [(2, "The attempt timed out after … s.")]),
        (['No column "a".', 'No column "b".', "No runner."], [(2, "No column …"), (1, "No runner.")]),
        (["It has failed:\nno memory\nSee the log."], [(1, "It has failed: no memory")]),
    ],
    ids=["one raise", "two raises", "a group", "a chain", "two calls of a library", "numbers", "names", "a colon"],
)
def test_errors_are_counted_by_where_they_were_raised_and_headed_by_the_exception(errors, causes):
    assert [(cause.count, cause.heading) for cause in causes_of(errors)] == causes


def test_the_causes_are_bounded_and_every_task_is_counted():
    causes = causes_of("x" * length for length in range(1, 251))
    assert (len(causes), causes[-1].count, causes[-1].heading) == (201, 50, "Other causes, which ledger.jsonl has")
