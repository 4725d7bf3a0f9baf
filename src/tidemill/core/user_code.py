"""Importing what a config names as `file.py:name` or `module:name`, and reporting that code's errors."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from itertools import dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any

from tidemill.core.errors import InputError, TidemillError, UserCodeError, listing, quote
from tidemill.core.text_files import no_such_file
from tidemill.core.user_files import local_copy

_OUR_SOURCE = (str(Path(__file__).parents[1] / "_")[:-1], "<frozen importlib", importlib.__file__)
_THREADS_AND_LOOPS = tuple(
    str(Path(traceback.__file__).with_name(name)) for name in ("asyncio", "concurrent", "thread")
)


def load_object(reference: str) -> Any:
    """The object that `reference` names. A file is run once in each process."""
    source, _, name = reference.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f'No module {quote(source)}. For a file, write "{source}.py:{name}".') from None
        raise UserCodeError(f"{source} can't be imported:\n{user_traceback(error)}") from None
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{source} has no {quote(name)}. It defines {listing(defined)}.")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    # Named after the whole path, so that a user's `random.py`, or two projects' `reward.py`, replace nothing.
    name = f"_tidemill_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if not (path := local_copy(path)).is_file():
        raise InputError(no_such_file(path))
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files that it imports from beside itself
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def forget_user_files() -> None:
    """Have files read anew, since a notebook's user may have edited them."""
    for name in [name for name in sys.modules if name.startswith("_tidemill_user_")]:
        del sys.modules[name]


def describe(error: BaseException) -> str:
    """The text of an error from a user's code: a `TidemillError`'s message, or any other error's traceback."""
    return str(error) if isinstance(error, TidemillError) else user_traceback(error)


def user_traceback(error: BaseException) -> str:
    """The error with its traceback, from the first frame that isn't Tidemill's own."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OUR_SOURCE):
        frames = frames.tb_next
    if frames is None and not isinstance(error, SyntaxError):
        frames = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def user_stack(frames: traceback.StackSummary) -> str:
    """The stack of a user's code: the frames from the first that is neither Tidemill's nor Python's own."""
    kept = dropwhile(lambda frame: frame.filename.startswith((*_OUR_SOURCE, *_THREADS_AND_LOOPS)), frames)
    return "".join(traceback.format_list(list(kept)))
