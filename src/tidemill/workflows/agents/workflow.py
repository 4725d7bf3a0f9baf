"""The workflow of an agent that knows nothing of Tidemill: it gets a URL and a key, and gives back its reward.

It is a function, a command, or an environment of the `verifiers` library.
"""

import contextlib
import copy
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from tidemill.core.errors import InputError, listing, quote
from tidemill.core.experience import Experience
from tidemill.core.process.waiting import unless_raised
from tidemill.core.scores import Completion, Score, read_score
from tidemill.core.user_code import load_object
from tidemill.workflows.agents.command import (
    fresh_folder,
    raise_if_overstaying,
    reward_in,
    run_command,
)
from tidemill.workflows.agents.program import checked_command
from tidemill.workflows.agents.verifiers import client as verifiers
from tidemill.workflows.api.session import AgentSession
from tidemill.workflows.calling import accepted_by, call
from tidemill.workflows.config import WorkflowConfig
from tidemill.workflows.episode import Episode, LimitReached
from tidemill.workflows.episodic import EpisodeResult, EpisodeWorkflow

Returned = TypeVar("Returned")

_GIVEN = ("base_url", "api_key")


class AgentWorkflow(EpisodeWorkflow):
    async def run_async(self) -> list[Experience]:
        if (config := self.settings.config).environment:  # here, so that its loading is no part of an episode's time
            self._environment = await verifiers.running(config.args)
        async with contextlib.AsyncExitStack() as self._until_scored:
            return await super().run_async()

    async def play(self, episode: Episode, result: EpisodeResult, replayed: list[str]) -> None:
        config = self.settings.config
        kind = self._play_function if config.agent else self._play_command if config.command else self._play_verifiers
        await kind(episode, result)

    async def _play_function(self, episode: Episode, result: EpisodeResult) -> None:
        config = self.settings.config
        solve, row = load_agent(config), copy.deepcopy(self.task.raw_task | config.args)

        def agent(url: str, key: str) -> Awaitable[Any]:
            return call(solve, **accepted_by(solve, row | {"base_url": url, "api_key": key}, or_kwargs=True))

        returned = await self._served(episode, agent)
        if isinstance(returned, str) and self.task.reward_fn:
            result.score, result.answer = Score(None, {}), Completion(returned)
        elif isinstance(returned, str):
            raise InputError("The agent returned text. Have it return its reward, or add a [reward] to score that.")
        else:
            result.score = read_score(returned, "The agent")

    async def _play_command(self, episode: Episode, result: EpisodeResult) -> None:
        config, folder = self.settings.config, await self._until_scored.enter_async_context(fresh_folder())
        command, row = config.command or [], self.task.raw_task | config.args
        result.answer = Completion("", folder=str(folder))  # if a limit ends it, there is still its work to inspect

        def agent(url: str, key: str) -> Awaitable[str]:
            return unless_raised(run_command(command, row, url, key, folder), raise_if_overstaying(episode))

        output = await self._served(episode, agent)
        if self.task.reward_fn:
            result.score, result.answer = Score(None, {}), Completion(output, folder=str(folder))
            return
        try:
            result.score = reward_in(output)
        except InputError:
            if not episode.ending:  # or else it has given up at a limit
                raise

    async def _play_verifiers(self, episode: Episode, result: EpisodeResult) -> None:
        agent = partial(self._environment.play, self.task.raw_task)
        result.score = await self._served(episode, agent, knows_limits=True)
        if episode.turns and result.score.reward is not None:
            result.answer = Completion(episode.turns[-1].response_text or "")

    async def _served(
        self, episode: Episode, agent: Callable[[str, str], Awaitable[Returned]], *, knows_limits: bool = False
    ) -> Returned:
        """Calls the agent with the endpoint's URL, and a key that makes its requests the episode's turns."""
        from tidemill.workflows.api.endpoint import process_endpoint  # a runner with no agent needs no web server

        endpoint, session = process_endpoint(), AgentSession(episode, self.task.rollout_args.get("stop", ()))
        try:
            with endpoint.register(session) as key:
                returned = await agent(endpoint.url, key)
                await session.settled()
        except Exception:
            if session.fault is None:
                if episode.ending and not knows_limits:  # the agent has not handled the error that a limit gave it
                    raise LimitReached from None
                raise
        if session.fault:
            raise session.fault
        return returned


def load_agent(config: WorkflowConfig) -> Callable[..., Any]:
    if isinstance(config.agent, str) and ":" not in config.agent:
        raise InputError(f'workflow.agent is {quote(config.agent)}. Name it as "file.py:function".')
    solve = load_object(config.agent) if isinstance(config.agent, str) else config.agent
    if not callable(solve) or len(accepted_by(solve, dict.fromkeys(_GIVEN), or_kwargs=True)) < len(_GIVEN):
        raise InputError("workflow.agent must be a function such as solve(base_url, api_key, **row).")
    if others := config.args.keys() - accepted_by(solve, config.args, or_kwargs=True).keys():
        raise InputError(f"workflow.args: the agent takes no {listing(sorted(others))}.")
    return solve


def columns_of_agent(config: WorkflowConfig) -> list[str]:
    """The columns that every row must have: a function's required parameters. Refuses an agent that can't be run."""
    if config.command:
        checked_command(config.command, "workflow.command")
        return []
    if config.environment:
        verifiers.check_environment(config.args)
        return []
    parameters = inspect.signature(load_agent(config)).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return [each.name for each in named if each.default is each.empty and each.name not in (*_GIVEN, *config.args)]
