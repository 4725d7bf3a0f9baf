"""One run of `architectures.py`. Its argument is the job as JSON, and its result the figures of its timed step."""

import json
import sys
from dataclasses import replace

import numpy as np
from parts.architectures.families import VOCABULARY, build
from parts.harness import require, send_result
from parts.step.loops import TidemillLoop, Work

from tidemill.engine.config import EngineConfig
from tidemill.model.language_model import LanguageModel
from tidemill.trainer.config import TrainerConfig

PROMPTS, PROMPT_TOKENS, GROUP_SIZE = 2, 44, 8
_WARM_UP_TOKENS = 8


def warmed_up(family: str, width: int, tokens: int) -> tuple[TidemillLoop, int]:
    """With the model's number of parameters."""
    model = LanguageModel(build(family, width))
    require(model.plain_reason is None, f"{family} takes the plain path, because {model.plain_reason}")
    prompts = np.random.default_rng(0).integers(3, VOCABULARY, (PROMPTS, PROMPT_TOKENS)).tolist()
    work = Work(prompts, GROUP_SIZE, tokens, end_ids=frozenset())
    loop = TidemillLoop(work, model, EngineConfig(), TrainerConfig())
    loop.work = replace(work, max_new_tokens=min(tokens, _WARM_UP_TOKENS))
    loop.step()
    loop.work = work
    return loop, model.module.num_parameters()


def main() -> None:
    loop, parameters = warmed_up(**json.loads(sys.argv[1]))
    send_result(loop.step() | {"parameters": parameters})


if __name__ == "__main__":
    main()
