"""The teacher of self-distillation, on a rank of the trainer: the student's own model, shown a context.

The context goes into the prompt that the chat template has written, at the end of the user's message. So the tools and
the template's variables are the student's, whoever has chosen them, and every id from the first sampled one on is kept.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tidemill.chat.context import ContextExceeded
from tidemill.chat.options import ChatOptions
from tidemill.model.text import Tokenizer
from tidemill.run.actors.scored_rows import NO_LOGPROBS, ScoredRow
from tidemill.run.batches.batch import TeacherScores
from tidemill.run.batches.teacher_contexts import TeacherContext
from tidemill.trainer.packing import TokenSequence
from tidemill.trainer.samples import PerToken


def score_with_contexts(
    rows: Sequence[ScoredRow],
    contexts: Sequence[TeacherContext | None],
    tokenizer: Tokenizer,
    logprobs_of: Callable[[list[TokenSequence]], list[PerToken]],
) -> list[TeacherScores]:
    """A row with no context is not scored, and nor is a token that the context has pushed past the context length.

    It scores at the rows' own temperature, so that an advantage comes from the context, and not from flattening.
    """
    sequences = [
        _with_context(row.sequence(row.temperature), context, tokenizer) if context and row.action_mask.any() else None
        for row, context in zip(rows, contexts, strict=True)
    ]
    found, scores = iter(logprobs_of([*filter(None, sequences)])), []
    for row, sequence in zip(rows, sequences, strict=True):
        teacher = torch.from_numpy(next(found)) if sequence else NO_LOGPROBS
        scores.append(row.scores(teacher, np.arange(int(row.action_mask.sum())) < len(teacher)))
    return scores


def prompt_with_context(prompt: Sequence[int], context: TeacherContext, tokenizer: Tokenizer) -> list[int]:
    """If the prompt lacks the context's question, its last message takes the context. Raw text gets it in front."""
    template, text = tokenizer.chat.renderer(ChatOptions()).template, tokenizer.decode(prompt, special=True)
    start = tokenizer.encode_text("")  # which a template may have left out
    has_start = list(prompt[: len(start)]) == start
    if after := template.without_thinking_tags(template.around_question[1]).rstrip():
        closing = f"(?<!/nothink)(?=(/nothink)?{re.escape(after)})"  # GLM's switch follows the message
        for before in (re.escape(context.question.strip()) + r"\s*?", ""):
            if ends := [each.end() for each in re.finditer(before + closing, text)]:
                tokens = tokenizer.encode_text(f"{text[: ends[-1]]}\n\n{context.text}{text[ends[-1] :]}")
                return tokens if has_start else tokens[len(start) :]
    return [*tokenizer.encode_text(f"{context.text}\n\n"), *prompt[len(start) * has_start :]]


def _with_context(own: TokenSequence, context: TeacherContext, tokenizer: Tokenizer) -> TokenSequence | None:
    first, limit = int(own.positions[0]), tokenizer.context_length
    try:
        prompt = prompt_with_context(own.tokens[:first].tolist(), context, tokenizer)
    except ContextExceeded:
        return None
    shift, tokens = len(prompt) - first, np.concatenate([prompt, own.tokens[first:]])
    allowed = [(mask, [at + shift for at in positions if at >= first]) for mask, positions in own.allowed]
    positions = own.positions[own.positions + shift < limit] + shift
    return TokenSequence(tokens, positions, own.temperature, allowed=allowed) if len(positions) else None
