"""What `tidemill eval` is to measure: a run's latest weights or any model, with the config to sample it by."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tidemill.cluster.config import FleetConfig
from tidemill.core.errors import InputError
from tidemill.core.user_code import forget_user_files
from tidemill.data.config import is_hub_dataset
from tidemill.model.config import LoraConfig
from tidemill.model.source import find_adapter, find_pretrained
from tidemill.run.config.file import ConfigSource, load_config
from tidemill.run.folder.base_model import check_base
from tidemill.run.folder.run_folder import RunFolder
from tidemill.run.inputs.read import Inputs, code_of
from tidemill.run.inputs.sources import to_evaluate
from tidemill.serving.config import TeacherConfig


@dataclass(frozen=True)
class EvalTarget:
    title: str
    inputs: Inputs
    checkpoint: Path | None
    """If set, its weights are loaded into the config's model."""


def load_target(
    name: str, config: Path | None, data: Path | None, reward: str | None, overrides: Sequence[str]
) -> EvalTarget:
    run = RunFolder(Path(name).expanduser().absolute())
    stored = (run.stored_manifest() or {}).get("config")
    if not (config or stored or data):
        raise InputError(f"{name} is no run's folder, so say what to ask it: with --data FILE, or --config FILE.")
    # A run's cluster may be long gone, and its blocks are not worth asking for.
    own = {key: section for key, section in (stored or {}).items() if key not in ("cluster", "fleet")}
    source: ConfigSource = config or own or {"data": {"train": data}, "reward": {"name": "exact_match"}}
    tasks = data and str(data if is_hub_dataset(data) else data.absolute())
    given: dict[str, Any] = {"data.eval": tasks, "model.name": None if stored else name}
    settings = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items() if value]
    if reward:
        settings += [f"reward.name={json.dumps(reward, ensure_ascii=False)}", "reward.args={}", "reward.parts={}"]
    loaded = load_config(source, [*settings, *overrides])
    engine = replace(loaded.engine, replicas=0, kind="embedded", urls=[], command=[], gpus=1)
    loaded = replace(loaded, fleet=FleetConfig(), engine=engine, train=replace(loaded.train, ranks=1))

    model, title, checkpoint = replace(loaded.model, lora=LoraConfig()), name, None
    if stored:
        checkpoint = next(iter(run.checkpoints()[-1:]), None)
        step = run.checkpoint_step()
        if run.model_step() >= max(1, step):
            model, step, checkpoint = replace(model, name=str(run.model)), run.model_step(), None
        elif checkpoint:
            model = replace(model, name=stored["model"]["name"], lora=LoraConfig(**stored["model"].get("lora", {})))
        else:
            raise InputError(f"{name} has no model or checkpoint yet.")
        title = f"{name} at step {step}"
        if checkpoint or find_adapter(model.name):
            check_base(run, find_pretrained(model.name, weights=True), is_adapter=not checkpoint)
    if not (held_out := {label: source for label, source in loaded.sources.items() if source.data.eval}):
        raise InputError("The config has no data.eval. Name the tasks with --data FILE.")
    if not all(source.reward.by_key() or source.workflow.may_score for source in held_out.values()):
        raise InputError("The config has no reward. Name one with --reward, such as exact_match.")
    forget_user_files()
    sources = [to_evaluate(label, source) for label, source in held_out.items()]
    # The run's own advantage, loss and teacher play no part, and needn't be at hand.
    train = replace(loaded.train, advantage=None, loss=None)
    loaded = replace(loaded, model=model, train=train, teacher=TeacherConfig())
    return EvalTarget(title, Inputs(loaded, sources, code_of(loaded)), checkpoint)
