"""Copying the metrics to TensorBoard and to Weights & Biases. Neither can stop a run: `metrics.jsonl` is the record."""

import importlib.util
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tidemill.core.errors import InputError, first_line
from tidemill.core.numbers import FLOAT32_MAX, bounded
from tidemill.run.config import TrackingConfig
from tidemill.run.folder.durable import JsonLines

Line = Mapping[str, Any]
Write = Callable[[Line], None]


def check_trackers(config: TrackingConfig) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config, name) and importlib.util.find_spec(name) is None:
            raise InputError(f"tracking.{name} needs its library. Install it with: pip install {name}")


@contextmanager
def tracking(
    config: TrackingConfig,
    folder: Path,
    manifest: Mapping[str, Any],
    history: Sequence[Line],
    warn: Callable[[str], None],
) -> Iterator[list[Write]]:
    """Yields a function for each tracker, which takes a line of the metrics."""

    @contextmanager
    def guarded(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever its library or its server may raise
            broken.add(name)
            warn(f"tracking.{name} has failed, and the run goes on without it: {first_line(error)}")

    def write(name: str, tracker: _TensorBoard | _Wandb, line: Line) -> None:
        if name not in broken:
            with guarded(name):
                tracker.write(line)

    def close(name: str, tracker: _TensorBoard | _Wandb, *ending: object) -> None:
        with guarded(name):
            tracker.close(has_failed=ending[0] is not None)

    broken: set[str] = set()
    kinds: dict[str, Callable[[], _TensorBoard | _Wandb]] = {
        "tensorboard": partial(_TensorBoard, folder),
        "wandb": partial(_Wandb, folder, config.wandb, manifest["config"], history),
    }
    with ExitStack() as stack:
        writers: list[Write] = []
        for name in (name for name in kinds if getattr(config, name)):
            with guarded(name):
                stack.push(partial(close, name, tracker := kinds[name]()))
                writers.append(partial(write, name, tracker))
        yield writers


class _TensorBoard:
    """Its files are written anew from the record at each start and rollback, so they have each step once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._record = folder / "tensorboard", JsonLines(folder / "metrics.jsonl")
        self._writer: Any = None
        self._step = math.inf

    def write(self, line: Line) -> None:
        lines = [line]
        if line["step"] <= self._step:
            from torch.utils.tensorboard import SummaryWriter

            self.close(has_failed=False)
            for events in self._folder.glob("events.out.tfevents.*"):
                events.unlink(missing_ok=True)
            self._writer, lines = SummaryWriter(str(self._folder), purge_step=0), list(self._record.read())
        for each in lines:
            for key, value in _numbers(each).items():
                self._writer.add_scalar(key, bounded(value, FLOAT32_MAX), each["step"])
        self._writer.flush()
        self._step = line["step"]

    def close(self, *, has_failed: bool) -> None:
        if self._writer:
            self._writer.close()


class _Wandb:
    """A resume goes on with the same run of theirs."""

    def __init__(self, folder: Path, project: str, config: Mapping[str, Any], history: Sequence[Line]) -> None:
        import wandb

        marker = folder / "wandb-id"
        is_new = not marker.exists()
        own = uuid.uuid4().hex if is_new else marker.read_text().strip()
        settings = wandb.Settings(console="off", disable_git=True, quiet=True)
        self._run = wandb.init(
            project=project,
            id=own,
            name=folder.name,
            dir=folder,
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        marker.write_text(f"{own}\n")
        # A job's set-up lines and a server's command may hold secrets.
        shown = {name: section for name, section in config.items() if name not in ("fleet", "engine")}
        self._run.config.update(shown, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")
        for line in history if is_new else ():
            self.write(line)

    def write(self, line: Line) -> None:
        self._run.log({"step": line["step"], **_numbers(line)})

    def close(self, *, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


def _numbers(line: Line) -> dict[str, float]:
    return {key: value for key, value in line.items() if key != "step" and value is not None and math.isfinite(value)}
