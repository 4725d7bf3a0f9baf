"""Downloading a model into the Hugging Face cache, as transformers does: each file by its name.

No download depends on a listing of the repository, since some mirrors serve files but no listing.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from tidemill.core.errors import InputError, first_line, quote
from tidemill.model import files
from tidemill.model.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, TOKENIZER_CONFIG, has_weights

# Whatever else transformers may read beside the weights. A model has only some of them.
_OPTIONAL_FILES = [ADAPTER_CONFIG, files.TEMPLATE, *files.TOKENIZER_FILES, *files.BESIDE_TOKENIZER]
_DOWNLOAD_THREADS = 8


def download(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """The model's folder in the cache. If all of it is there already, no connection is made."""
    try:
        return _download(name, weights, revision)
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


def _cached_folder(name: str, revision: str | None) -> Path | None:
    """The cached folder, if it has all of the model's config and tokenizer files."""
    wanted = [*_OPTIONAL_FILES, TOKENIZER_CONFIG, f"{files.NAMED_TEMPLATES}/*"]
    try:  # snapshot_download knows which files are missing, if the cache was filled from a listing
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, local_files_only=True))
    except OSError:
        return None

    def is_known(file: str) -> bool:  # there, or known not to exist
        return bool(try_to_load_from_cache(name, file, revision=revision))

    # Whoever loaded only a vision model's weights and tokenizer has left its processor behind.
    needs_processor = "vision_config" in files.read_json(folder / CONFIG) and not is_offline_mode()
    lacks_processor = needs_processor and not any(map(is_known, files.PROCESSOR_CONFIGS))
    return folder if is_known(TOKENIZER_CONFIG) and not lacks_processor else None


def _download(name: str, weights: bool, revision: str | None) -> Path:
    if (cached := _cached_folder(name, revision)) and _is_whole(cached):
        return cached
    try:
        folder = Path(hf_hub_download(name, CONFIG, revision=revision)).parent
    except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
        if not (
            _is_404(error) or (is_offline_mode() and isinstance(try_to_load_from_cache(name, ADAPTER_CONFIG), str))
        ):
            raise
        folder = Path(hf_hub_download(name, ADAPTER_CONFIG, revision=revision)).parent

    def fetch(file: str) -> bool:
        """Download a file. False only if the hub says that there is none: a lost chat template would go unnoticed."""
        try:
            path = Path(hf_hub_download(name, file, revision=revision))
        except (RemoteEntryNotFoundError, LocalEntryNotFoundError) as error:
            if _is_404(error) or (is_offline_mode() and "safetensors" not in file):
                return False
            raise
        if path != folder / file:
            raise InputError(f"model.name: {quote(name)} has changed on the hub during its download. Run this again.")
        return True

    if folder != cached:
        with ThreadPoolExecutor(_DOWNLOAD_THREADS) as threads:
            list(threads.map(fetch, [*_OPTIONAL_FILES, *_named_templates(name, folder.name)]))
        fetch(TOKENIZER_CONFIG)  # last, so that its presence marks the others as complete
    has_adapter = (folder / ADAPTER_CONFIG).is_file()  # its base is the model beside it, if there is one
    wants_model = (weights or has_adapter) and (folder / CONFIG).is_file()
    if wants_model and not has_weights(folder) and not fetch(files.WEIGHTS) and fetch(files.INDEX):
        # On this thread, where an interrupt has the client remove its partial file.
        for shard in files.shard_names(folder):
            fetch(shard)
    if has_adapter:
        fetch(ADAPTER_WEIGHTS)  # last, so that its presence marks such a model as complete
    return folder


def _is_whole(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG).is_file():
        return (folder / ADAPTER_WEIGHTS).is_file()
    return has_weights(folder) and (folder / CONFIG).is_file()


def _named_templates(name: str, commit: str) -> list[str]:
    """With no listing, this is the one that transformers ever picks by itself."""
    if not is_offline_mode():
        with contextlib.suppress(HfHubHTTPError):
            listed = HfApi().list_repo_tree(name, files.NAMED_TEMPLATES, revision=commit)
            return [entry.path for entry in listed if entry.path.endswith(".jinja")]
    return [f"{files.NAMED_TEMPLATES}/tool_use.jinja"]


def _is_404(error: BaseException) -> bool:
    """A mirror's 404 lacks the header that says what is missing, and the client then gives it as the cause."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)
