"""The workflow of an agent that knows nothing of Tidemill: it gets a URL and a key, and returns its reward."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.scores import Score, read_score
from tidemill.core.user_code import load_object
from tidemill.workflows.calling import call, named_by
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.episode import Episode, OutOfRoom
from tidemill.workflows.episodic import Episodic, Standing

_GIVEN = ("base_url", "api_key")


class AgentRuns(Episodic):
    async def play(self, episode: Episode, standing: Standing, replayed: list[str]) -> None:
        from tidemill.workflows.api.endpoint import own_endpoint
        from tidemill.workflows.api.session import Caller  # a runner that has no agent needs no web server

        task, config, endpoint = self.task, self.rules.config, own_endpoint()
        solve, caller = load_agent(config), Caller(episode, config.tool_parser, task.rollout_args.get("stop", ()))
        try:
            with endpoint.admitting(caller) as key:
                values = copy.deepcopy(task.raw_task | config.args) | {"base_url": endpoint.url, "api_key": key}
                result = await call(solve, **named_by(solve, values, or_any=True))
        except Exception:
            if caller.fault is None:
                if episode.ending:  # it has not expected the refusal
                    raise OutOfRoom from None
                raise
        if caller.fault:
            raise caller.fault
        if isinstance(result, str) and task.reward_fn:
            standing.score, standing.answer = Score(None, {}), result
        elif isinstance(result, str):
            raise InputError("The agent returned text. Have it return its reward, or add a [reward] to score that.")
        else:
            standing.score = read_score(result, "The agent")


def load_agent(config: WorkflowConfig) -> Callable[..., Any]:
    if isinstance(config.agent, str) and ":" not in config.agent:
        raise InputError(f'workflow.agent is {quote(config.agent)}. Name it as "file.py:function".')
    solve = load_object(config.agent) if isinstance(config.agent, str) else config.agent
    if not callable(solve) or len(named_by(solve, dict.fromkeys(_GIVEN), or_any=True)) < len(_GIVEN):
        raise InputError("workflow.agent must be a function such as solve(base_url, api_key, **row).")
    if others := config.args.keys() - named_by(solve, config.args, or_any=True).keys():
        raise InputError(f"workflow.args: the agent takes no {listing(sorted(others))}.")
    return solve


def columns_of_agent(config: WorkflowConfig) -> list[str]:
    """Those that every row must have."""
    parameters = inspect.signature(load_agent(config)).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return [each.name for each in named if each.default is each.empty and each.name not in (*_GIVEN, *config.args)]
