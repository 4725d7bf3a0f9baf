"""Messages to token ids, and sampled ids to a message, in each model's own format.

Start at `codec.py`. Runners use `excerpts.py`, `messages.py`, `options.py` and `turns.py`, which import no
transformers.
"""
