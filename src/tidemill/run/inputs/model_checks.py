"""The checks of a run's models that need transformers, but no weights.

In a run, the trainer's first rank does these checks, since it has to import that anyway.
"""

from collections.abc import Mapping
from pathlib import Path

import torch

from tidemill.core.errors import InputError, quote
from tidemill.model.config import ModelConfig
from tidemill.model.loading.architecture import check_loadable
from tidemill.model.loading.lora_targets import check_targets
from tidemill.model.loading.pretrained import blank_module
from tidemill.model.source import Pretrained, errors_naming
from tidemill.model.text import Tokenizer


def check_models(tokenizer: Tokenizer, folder: Path, config: ModelConfig, others: Mapping[str, Pretrained]) -> None:
    """`others` are the teacher and the auxiliary models, by section."""
    check_loadable(folder)
    for section, other in others.items():
        with errors_naming(f"{section}.name"):
            its_tokenizer = Tokenizer(other.folder, adapter=other.adapter)
        if section == "teacher":
            _check_teacher(its_tokenizer, tokenizer)
    if config.lora.targets:
        check_targets(blank_module(folder, torch.device("meta")), config.lora.targets)


def _check_teacher(teacher: Tokenizer, student: Tokenizer) -> None:
    if others := [(at, token) for token, at in student.vocabulary.items() if teacher.vocabulary.get(token) != at]:
        at, token = min(others)
        raise InputError(
            f"teacher.name has another vocabulary: {len(others):,} of the student's tokens differ, such as "
            f"{quote(token)} at {at}. The teacher scores the student's own ids, so take one of the same family."
        )
    if teacher.context_length < student.context_length:
        raise InputError(f"teacher.name has a context of {teacher.context_length}. Set model.context_length to that.")
