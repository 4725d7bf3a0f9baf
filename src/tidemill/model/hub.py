"""Downloading a model into the Hugging Face cache, as transformers does: each file by its name.

The repository is never listed, since some mirrors serve files but no listing.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from tidemill.core.errors import InputError, first_line, quote
from tidemill.model.files import CONFIG, INDEX, WEIGHTS, has_weights, shard_names

_TOKENIZER_CONFIG = "tokenizer_config.json"
# Whatever else transformers may read for a causal language model and its tokenizer. A model has only some of them.
_OPTIONAL_FILES = [
    "generation_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "emoji.json",
    "tiktoken.model",
    "tekken.json",
]
_DOWNLOAD_THREADS = 8


def download(name: str, *, weights: bool) -> Path:
    """The model's folder in the cache. If all of it is there already, no connection is made."""
    try:
        return _download(name, weights)
    except InputError:
        raise
    except HFValidationError:
        raise InputError(f'model.name: {quote(name)} is neither a folder nor a hub name like "owner/model".') from None
    except GatedRepoError:
        fix = "Accept its licence on huggingface.co, then run `hf auth login`."
        raise InputError(f"model.name: {quote(name)} is gated. {fix}") from None
    except RemoteEntryNotFoundError:
        raise InputError(f"model.name: {name} has no {CONFIG}. Name a model saved by transformers.") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        if isinstance(error, RepositoryNotFoundError) or _is_404(error):
            raise InputError(
                f"model.name: there is no folder or hub model {quote(name)}. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from None
        raise InputError(
            f"model.name: {quote(name)} is not on this machine and could not be downloaded. "
            f"Check the spelling and the connection. The hub's client says: {first_line(error)}"
        ) from None


def _cached_folder(name: str) -> Path | None:
    """The cached folder, if it has all of the model's config and tokenizer files."""
    try:  # snapshot_download knows which files are missing, if the cache was filled from a listing
        folder = snapshot_download(name, allow_patterns=[*_OPTIONAL_FILES, _TOKENIZER_CONFIG], local_files_only=True)
    except OSError:
        return None
    return Path(folder) if try_to_load_from_cache(name, _TOKENIZER_CONFIG) else None  # there, or known not to exist


def _download(name: str, weights: bool) -> Path:
    if (cached := _cached_folder(name)) and has_weights(cached) and (cached / CONFIG).is_file():
        return cached
    folder = Path(hf_hub_download(name, CONFIG)).parent

    def fetch(file: str) -> bool:
        """Download a file. False only if the hub says that there is none: a lost chat template would go unnoticed."""
        try:
            path = Path(hf_hub_download(name, file))
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
            if _is_404(error) or (is_offline_mode() and "safetensors" not in file):
                return False
            raise
        if path != folder / file:
            raise InputError(f"model.name: {quote(name)} has changed on the hub during its download. Run this again.")
        return True

    if folder != cached:
        with ThreadPoolExecutor(_DOWNLOAD_THREADS) as threads:
            list(threads.map(fetch, _OPTIONAL_FILES))
        fetch(_TOKENIZER_CONFIG)  # last, so that its presence marks the others as complete
    if weights and not has_weights(folder) and not fetch(WEIGHTS) and fetch(INDEX):
        for shard in shard_names(folder):  # on this thread, where an interrupt has the client remove its partial file
            fetch(shard)
    return folder


def _is_404(error: BaseException) -> bool:
    """A mirror's 404 lacks the header that says what is missing, and the client then gives it as the cause."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)
