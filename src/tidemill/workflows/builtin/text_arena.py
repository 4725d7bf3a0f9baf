"""TextArena's games for one player, as environments.

They seed and use Python's global `random`. So each call has that to itself, with its own game's state in it.
"""

import contextlib
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tidemill.core.errors import InputError, nearest, quote
from tidemill.core.experience import Message

_GLOBAL_RANDOM = threading.Lock()


class TextArena:
    """A row's `game` takes the place of the config's, and its `seed` seeds the game. `options` go to the game."""

    def __init__(self, game: str | None = None, **options: Any) -> None:
        self._random_state = random.Random().getstate()
        try:
            with self._own_random():
                import textarena
        except ImportError:
            raise InputError("The environment \"textarena\" needs its extra: pip install '.[textarena]'") from None
        self._arena, self._name, self._options = textarena, game, options

    def reset(self, row: Mapping[str, Any], seed: int | None = None) -> str:
        name, games = row.get("game", self._name), self._arena.envs.registration.ENV_REGISTRY
        if not isinstance(name, str):
            raise InputError('TextArena needs a game, as workflow.args = { game = "GuessTheNumber-v0" } or in the row.')
        # The usual form of a game repeats all that has happened in every observation.
        if (raw := f"{name.removesuffix('-raw')}-raw") not in games:
            guess = nearest(name, [each.removesuffix("-raw") for each in games if each.endswith("-raw")])
            raise InputError(f"TextArena has no game {quote(name)}." + (f" Did you mean {guess}?" if guess else ""))
        seed = row.get("seed", seed)
        self._random_state = random.Random(seed).getstate()
        with self._own_random():
            self._game = self._arena.make(raw, **self._options)
            self._game.reset(num_players=1, seed=seed)
            return self._observation()

    def step(self, action: str, message: Message | None = None) -> tuple[str, float, bool]:
        with self._own_random():
            is_done, _ = self._game.step(message["content"] if message else action)
            return ("", self._game.close()[0][0], True) if is_done else (self._observation(), 0.0, False)

    def _observation(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for _, text, kind in messages if kind != self._arena.ObservationType.PLAYER_ACTION)

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        with _GLOBAL_RANDOM:
            others = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(others)
