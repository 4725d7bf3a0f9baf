"""A run from start to end: check the input, lock the folder, start Ray, train, and print the summary."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tidemill.cluster.runtime.connection import connecting
from tidemill.core.errors import InputError, RunError, UserCodeError
from tidemill.core.user_code import user_traceback
from tidemill.run.config.file import ConfigSource, config_path
from tidemill.run.config.node_plan import check_fleet
from tidemill.run.folder.base_model import check_base_of_adapter
from tidemill.run.folder.manifest import Manifest, describe
from tidemill.run.folder.model_digest import digest_models
from tidemill.run.folder.record import store_held_out_rows
from tidemill.run.folder.run_folder import Progress, RunFolder
from tidemill.run.inputs.model_folders import fetch_weights, find_model_folders
from tidemill.run.inputs.read import Inputs, read_inputs
from tidemill.run.interrupts import OnSignal, run_stoppable
from tidemill.run.monitor.advice import Adviser
from tidemill.run.monitor.display import Display
from tidemill.run.monitor.trackers import tracking
from tidemill.run.requeue import requeuing
from tidemill.run.result import Result

Callback = Callable[[dict[str, Any]], object]


def train(
    config: ConfigSource,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    callback: Callback | None = None,
) -> Result:
    """Train as `tidemill train` does, or resume the run in `out`.

    `config` is a TOML file's path, or a dict of its sections, in which a reward may be the function itself, and
    `data.train` and `data.eval` a list of dicts or a `datasets.Dataset`. `overrides` are as for `--set`, such as
    `["train.steps=60"]`. By default `out` is `runs/NAME` beside the file `NAME.toml`, or `runs/default` for a dict.

    `callback` gets each step's metrics, from step 1 on. If it returns True, the run ends there and saves its model.

    Raises `TidemillError` for bad input and for a run that can't go on. An interrupt saves a checkpoint, and then
    raises `KeyboardInterrupt`. If this process is already connected to Ray, the run uses that Ray and leaves it up.
    """
    if not (callback is None or callable(callback)) or inspect.iscoroutinefunction(callback):
        raise InputError(f"callback is {callback!r:.80}. It must be a plain function that takes a step's metrics.")
    inputs = read_inputs(config, overrides)
    folder = RunFolder(Path(out or _default_folder(config)).expanduser().absolute())
    manifest = describe(inputs, folder.data_digests())
    if folder.has_manifest:
        manifest["models"] = digest_models(inputs.config)
    changes = folder.check(manifest)
    with folder.lock(manifest):
        display, steps = Display(), inputs.config.train.steps
        last_step = folder.last_step(manifest)
        if folder.is_finished(last_step, inputs.config.model.lora.merge):
            for change in changes:
                display.warn(f"Since this run was trained, {change}. To train anew, give another folder with --out.")
            limit = "train.patience" if last_step < steps else "train.steps"
            display.say(f"The run in {folder.path} has already finished. Raise {limit} to go on.")
        else:
            with requeuing(inputs.config.cluster.requeue, folder, display) as on_signal:
                try:
                    _run(inputs, folder, manifest, display, callback and partial(_asks_to_stop, callback), on_signal)
                except KeyboardInterrupt:
                    saved = folder.checkpoints()
                    last = f"The last checkpoint is {saved[-1]}." if saved else "There is no checkpoint yet."
                    display.say(f"Stopped. {last} The same command resumes the run.")
                    raise
                except OSError as error:
                    raise RunError(f"{error}. Once that is fixed, the same command resumes the run.") from error
        best = folder.checkpoint(step) if (step := folder.best_step()) else None
        result = Result(folder.path, folder.model, folder.metrics.read(), best, inputs.config)
        display.summary(result, inputs.sources)
    return result


def _asks_to_stop(callback: Callback, metrics: dict[str, Any]) -> bool:
    """Only a bool counts, since `lambda metrics: axes.plot(...)` returns something too."""
    try:
        answer = callback(metrics)
    except Exception as error:
        raise UserCodeError(f"The callback failed at step {metrics['step']}:\n{user_traceback(error)}") from error
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _run(
    inputs: Inputs,
    folder: RunFolder,
    manifest: Manifest,
    display: Display,
    on_step: Callable[[dict[str, Any]], bool] | None,
    on_signal: OnSignal,
) -> None:
    config, roll_back = inputs.config, partial(folder.roll_back, manifest, display.warn)
    models = find_model_folders(config)
    check_fleet(config)

    def begin() -> Progress:
        fetch_weights(config, models)
        for model in (models.model, *models.others.values()):
            check_base_of_adapter(model)
        manifest["models"] = digest_models(config)
        for change in folder.check(manifest):  # again, since a model may just have been downloaded
            display.warn(f"Since step {folder.checkpoint_step()}, {change}. The run goes on with that.")
        if folder.outdates_journal(manifest):
            display.warn(
                "The groups finished since the last checkpoint are sampled again, because the config, model or code "
                "has changed, or training had diverged."
            )
        if folder.checkpoints():
            display.say("Verifying the last checkpoint.")
        best, progress = folder.best_step(), roll_back()
        if best and config.train.keep_best and not folder.best_step():
            display.warn(f"The best step is now sought among those to come. {folder.checkpoint(best)} is kept too.")
        store_held_out_rows(folder, inputs.sources)
        if progress.step:
            display.say(f"Resuming after step {progress.step}.")
        history = folder.metrics.read()
        display.listeners.append(Adviser(manifest["config"], history, display.warn).step)
        trackers = tracking(config.tracking, folder.path, manifest, history, display.warn)
        display.listeners += stack.enter_context(trackers)
        stack.enter_context(display).doing("loading the model")
        return progress

    has_remote_blocks = config.fleet.provider not in (None, "local")
    with connecting(config.cluster, expects_other_machines=has_remote_blocks) as connect, ExitStack() as stack:
        # Imported while Ray starts. It imports Ray, which must see the private settings first.
        from tidemill.run.driver import run_on_ray

        connect()
        run_stoppable(
            partial(run_on_ray, inputs, models, folder, begin, roll_back, display, on_step),
            on_stop=lambda: display.say("Saving and stopping. Press Ctrl-C again to stop without saving."),
            on_signal=on_signal,
        )


def _default_folder(config: ConfigSource) -> Path:
    if isinstance(config, Mapping):
        return Path("runs", "default")
    path = config_path(config)
    return path.parent / "runs" / path.stem
