"""`tidemill check`: all that a run checks before it loads the weights, and a look at the first tasks."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tidemill.chat.context import ContextExceeded
from tidemill.chat.messages import Schema
from tidemill.chat.options import ChatOptions
from tidemill.cli.chat_format import describe_format, show_round_trip
from tidemill.cli.memory_table import memory_lines
from tidemill.core.errors import InputError, TidemillError, UserCodeError
from tidemill.core.experience import Message
from tidemill.core.user_code import user_traceback
from tidemill.data.task_file import TaskFile
from tidemill.run.config.node_plan import check_fleet, plan_node
from tidemill.run.inputs.model_folders import find_model_folders
from tidemill.run.inputs.read import read_inputs, warnings_by
from tidemill.run.inputs.sources import Source
from tidemill.run.memory.advice import described, why_it_does_not_fit
from tidemill.run.memory.estimate import GB, estimate
from tidemill.run.memory.job import Job, Machine, sample_prompts
from tidemill.run.monitor.display import Display
from tidemill.workflows.calling import on_one_thread
from tidemill.workflows.environments.loading import needs_models, new_environment
from tidemill.workflows.environments.native import NativeEnvironment
from tidemill.workflows.tools.toolbox import require_distinct

_SHOWN_TASKS = 2


def check_config(
    path: Path, overrides: Sequence[str], gpus: int | None = None, gpu_memory: float | None = None
) -> None:
    """With `gpus` or `gpu_memory`, in GB, it judges that hardware in place of this machine."""
    inputs = read_inputs(path, overrides)
    config, display, is_here = inputs.config, Display(), not (gpus or gpu_memory)
    check_fleet(config)
    folders = find_model_folders(config, may_lack_weights=True)
    # These take seconds, which the faults above needn't wait for.
    from tidemill.model.text import Tokenizer
    from tidemill.run.inputs.model_checks import check_models
    from tidemill.run.memory.measuring import measure_job, this_machine

    machine = this_machine(config.model.device if is_here else "auto")
    if not (gpu_memory or machine.gpus or is_here):
        raise InputError("--gpus needs --gpu-memory, since this machine has no GPU to go by.")
    tokenizer = Tokenizer(folders.model.folder, config.model.context_length, folders.model.adapter)
    check_models(tokenizer, folders.model.folder, config.model, folders.others)
    warnings = asyncio.run(warnings_by(tokenizer, inputs))
    offered: ChatOptions | None = None

    for source in inputs.sources:
        for file in source.files:
            for index, row in enumerate(file.rows[:_SHOWN_TASKS]):
                display.say(f"--- {file.place(index)}", "bold")
                if shown := asyncio.run(_first_turn(source, file, index)):
                    chat, tools = shown
                    options = ChatOptions.pop_from(
                        source.chat_options(file, index) | ({"tools": tools} if tools else {})
                    )
                    offered = offered or (options if options.tools else None)
                    try:
                        if tools:
                            tokenizer.chat.renderer(options).require_format()
                        prompt = tokenizer.chat.prompt(chat, options)
                    except InputError as error:
                        raise InputError(f"{file.place(index)}: {error}") from None
                    except ContextExceeded as error:
                        display.say(f"prompt: {error}, so the task is dropped.", "cyan")
                    else:
                        display.say(f"prompt, {len(prompt.tokens)} tokens:", "cyan")
                        display.say(prompt.text)
                for name, value in row.items():
                    if name != "prompt" or not shown:
                        display.say(f"{name}: {json.dumps(value, ensure_ascii=False, default=str)}", "cyan")
                display.say("")

    train, scheduled = config.train, config.train.steps * config.train.tasks_per_step
    first = inputs.sources[0]
    options = offered or ChatOptions.pop_from(first.chat_options(first.train, 0))
    if offered or first.config.workflow.is_agent or tokenizer.chat.renderer(options).template.has_tools:
        show_round_trip(display, tokenizer, options)
    display.say(f"Model: {config.model.name}, with a context of {tokenizer.context_length:,} tokens")
    display.say(f"Chat format: {describe_format(tokenizer, options)}")
    display.say(f"Tasks: {inputs.count('train'):,} to train on, {inputs.count('eval'):,} held out")
    per_weight = scheduled / sum(source.config.weight for source in inputs.sources)
    epochs = {each.name: per_weight * each.config.weight / len(each.train.rows) for each in inputs.sources}
    passes = [f"{_times(count)} through {name or 'the file'}" for name, count in epochs.items()]
    each = "" if train.algorithm == "sft" else f" x {config.rollout.group_size} answers"
    display.say(
        f"Run: {train.algorithm}, {train.steps:,} steps of {train.tasks_per_step} tasks{each}, {', '.join(passes)}"
    )
    if (fleet := config.fleet).provider:
        plan = plan_node(config)
        display.say(
            f"Fleet: up to {fleet.max_blocks} blocks x {fleet.nodes_per_block} nodes from {fleet.provider}, "
            f"each node with {plan.runners} runners and {plan.engines} engines"
        )
    prompts, targets = sample_prompts(inputs), config.model.lora.targets
    job = Job(config, *measure_job(tokenizer, folders.model.folder, targets, folders.others, prompts))
    if not is_here:
        machine = Machine(gpus or 1, int(gpu_memory * GB) if gpu_memory else machine.gpu_bytes)
    if not gpus and machine.gpus and (gpu_memory or config.cluster.address):  # there are as many as it asks for
        machine = replace(machine, gpus=estimate(job, machine).gpus, host_bytes=None)
    if job.model.heads % config.engine.gpus:
        raise InputError(f"engine.gpus is {config.engine.gpus}, and must divide the model's {job.model.heads} heads.")
    if not is_here and config.model.device in ("cpu", "mps"):
        warnings.append(f'model.device is "{config.model.device}". To train on these GPUs, set it to "auto".')
    if (cache := config.engine.cache_tokens) and cache < job.sequence_tokens - 1:
        warnings.append(f"engine.cache_tokens is {cache}, so a request for a longer sequence will be refused.")
    for line in memory_lines(job, estimate(job, machine)):
        display.say(line)
    for warning in warnings:
        display.warn(warning)
    if reason := why_it_does_not_fit(job, machine):
        raise InputError(reason)
    if is_here:
        find_model_folders(config)  # which refuses a folder with no weights
    display.say("Ready to train." if is_here else f"It fits {described(machine)}.", "green")


async def _first_turn(source: Source, file: TaskFile, row: int) -> tuple[list[Message], Sequence[Schema]] | None:
    """The chat and the tools, if they can be known without a model."""
    workflow = source.config.workflow
    if workflow.is_agent or needs_models(workflow):
        return None
    if not workflow.environment:
        return (chat, source.tools) if (chat := file.chat(row)) else None
    try:
        await (environment := new_environment(workflow, [])).prepare()
        with on_one_thread():
            try:
                chat = await environment.reset(file.chat(row) or file.config.messages, file.rows[row], 0)
                is_listed = not isinstance(environment, NativeEnvironment)
                tools = [*source.tools, *([] if is_listed else (await environment.toolbox([])).schemas)]
            finally:
                await environment.close()
    except TidemillError:
        raise
    except Exception as error:
        raise UserCodeError(f"{file.place(row)}: the environment has failed:\n{user_traceback(error)}") from None
    require_distinct(tools)
    return chat, tools


def _times(count: float) -> str:
    rounded = float(f"{count:.2g}")
    return "once" if rounded == 1 else f"{rounded:,g} times"
