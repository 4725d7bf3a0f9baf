"""Options that are each valid, and yet can't be meant together."""

import re
from collections.abc import Iterator

from tidemill.chat.options import normalized_kwargs
from tidemill.core.errors import quote
from tidemill.data.placeholders import placeholders
from tidemill.data.task_file import prompt_error
from tidemill.engine.config import EngineConfig
from tidemill.engine.request import Sampling
from tidemill.engine.servers import BACKENDS
from tidemill.rewards.builtin import judge
from tidemill.rewards.config import RewardConfig, RewardPart
from tidemill.run.config import LABELLED, RunConfig, SourceConfig
from tidemill.run.config.node_plan import plan_node
from tidemill.serving.config import TeacherConfig
from tidemill.workflows.config import WorkflowConfig

_ONLY_WITH_REWARDS = ("advantage", "resample_rounds", "overlong_share")
_KINDS_OF_WORKFLOW = ("name", "agent", "command", "environment", "tools", "mcp_servers")
_OF_EPISODES = (
    "max_turns",
    "max_episode_tokens",
    "max_episode_s",
    "unfinished_reward",
    "error_reward",
    "curriculum",
)
_OF_ANOTHER_MODEL = ("name", "url", "kind", "device", "dtype")
_OF_SERVERS = ("urls", "command", "gpus", "colocate", "weight_sync", "start_timeout_s")
_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:([1-5]?\d{1,4}|6[0-5]\d{3}))?(/[\w./-]*)?", re.ASCII)


def conflicts(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yields the key at fault and a message for each."""
    train, lora = config.train, config.model.lora
    for label, source in config.sources.items():
        for key, message in _of_source(source, config):
            yield ("mixture", f"[mixture.{label}]: {message}") if label else (key, message)
    for key in ("train", "eval") if config.mixture else ():
        if getattr(config.data, key):
            yield f"data.{key}", f"data.{key} and [mixture] are both set. Give each file as mixture.LABEL.data.{key}."
    for section, usual in (("reward", RewardConfig()), ("workflow", WorkflowConfig())):
        if getattr(config, section) not in (usual, *(getattr(each, section) for each in config.sources.values())):
            yield section, f"[{section}] has no effect: each file of the mixture has its own, mixture.LABEL.{section}."
    if config.auxiliary and not any(
        each.workflow.name or each.workflow.environment or _judges(each.reward) for each in config.sources.values()
    ):
        yield "auxiliary", '[auxiliary] is for reward.name = "judge", a workflow or an environment, and none is set.'
    for section in LABELLED:
        for label in (each for each in getattr(config, section) if not re.fullmatch(r"[\w-]+", each)):
            yield section, f"[{section}] has the label {quote(label)}. Use letters, digits, - and _."
    yield from _of_other_models(config)
    if config.rollout.group_size == 1 and learns_from_rewards(config):
        yield "rollout.group_size", "rollout.group_size is 1, and answers are compared with each other. Raise it."
    if "" in config.rollout.stop:
        yield "rollout.stop", "rollout.stop has an empty string, which would end every answer at once."
    if train.mini_batches > train.tasks_per_step:
        yield (
            "train.mini_batches",
            f"train.mini_batches is {train.mini_batches}, and each needs one of a step's {train.tasks_per_step} "
            "tasks. Lower it, or raise train.tasks_per_step.",
        )
    for name in () if learns_from_rewards(config) else _ONLY_WITH_REWARDS:
        if getattr(train, name):
            why = f"acts on rewards, which {quote(train.algorithm)} doesn't learn from"
            yield f"train.{name}", f"train.{name} {why}. Leave it out."
    if not lora.rank and (lora.targets or lora.merge):
        yield "model.lora.rank", "[model.lora] has no effect while its rank is 0. Set model.lora.rank, say to 16."
    if train.max_staleness and config.scheduler.over_rollout.ratio:
        fix = "Both deal with slow tasks: set one of them to 0."
        yield "train.max_staleness", f"train.max_staleness and scheduler.over_rollout.ratio are both set. {fix}"
    if train.take_ready and not train.max_staleness:
        why = "chooses among tasks that are sampled ahead, and train.max_staleness is 0"
        yield "train.take_ready", f"train.take_ready {why}. Set that, say to 4."
    yield from _of_best(config)
    yield from _of_engines(config)


def learns_from_rewards(config: RunConfig) -> bool:
    algorithm = config.train.algorithm
    return bool(config.teacher.reward_weight) if algorithm == "distill" else algorithm != "sft"


def _of_source(source: SourceConfig, config: RunConfig) -> Iterator[tuple[str, str]]:
    reward, workflow, data = source.reward, source.workflow, source.data
    if data.train is None:
        yield "data.train", "data.train is missing. It names the file with the tasks to train on."
    if not (reward.by_key() or workflow.may_score) and learns_from_rewards(config):
        yield "reward.name", 'no reward. Add [reward] with name = "exact_match", or name = "file.py:function".'
    if reward.name is not None and reward.parts:
        yield "reward.parts", 'reward.name and reward.parts are both set. Make it one of the parts, or set it to "".'
    if reward.args and reward.name is None:
        yield "reward.args", "reward.args is for reward.name, which is not set. Each of reward.parts has its own args."
    yield from _of_reward(reward, list(config.auxiliary))
    if data.messages and (fault := prompt_error(data.messages)):
        yield "data.messages", f"data.messages {fault}"
    try:
        normalized_kwargs(data.chat_template_kwargs)
    except ValueError as error:
        yield "data.chat_template_kwargs", f"data.chat_template_kwargs: {error}."
    kinds = [f"workflow.{name}" for name in _KINDS_OF_WORKFLOW if getattr(workflow, name)]
    if len(kinds) > 1 and (workflow.name or workflow.is_agent):
        fix = (
            "It has its own tools"
            if kinds[0] == "workflow.environment"
            else "Only an environment and tools go together"
        )
        yield kinds[1], f"{kinds[0]} and {kinds[1]} are both set. {fix}."
    if workflow.sandbox != WorkflowConfig().sandbox and "python" not in workflow.tools:
        yield "workflow.sandbox", '[workflow.sandbox] is for workflow.tools = ["python"]. code_tests has reward.args.'
    if not (workflow.is_agent or workflow.is_conversation):
        for name in (each for each in _OF_EPISODES if getattr(workflow, each) != getattr(WorkflowConfig(), each)):
            yield f"workflow.{name}", f"workflow.{name} is for an environment, tools or an agent, and none is set."
    if workflow.args and not workflow.may_score:
        yield "workflow.args", "workflow.args is for a workflow, an environment or an agent, and none is set."
    if workflow.curriculum != "none" and config.train.algorithm == "sft":
        yield "workflow.curriculum", 'workflow.curriculum has no effect on "sft", in which the policy plays no turn.'
    if workflow.curriculum == "backward" and workflow.is_agent:
        yield "workflow.curriculum", "The backward curriculum replays an expert's actions, which an agent can't take."
    if workflow.is_agent and data.messages:
        yield "data.messages", "data.messages has no effect on an agent, which writes its own. Leave it out."


def _judges(reward: RewardConfig) -> dict[str, RewardPart]:
    return {key: part for key, part in reward.by_key().items() if part.name == "judge"}


def _of_reward(reward: RewardConfig, auxiliary: list[str]) -> Iterator[tuple[str, str]]:
    for key, part in _judges(reward).items():
        for fault in judge.faults(part.args, auxiliary):
            yield "reward.parts" if reward.parts else "reward.args", f"{key}.{fault}"
    if reward.timeout_reward and reward.timeout_s is None:
        yield "reward.timeout_reward", "reward.timeout_reward is for reward.timeout_s, which is not set."
    if reward.timeout_s is not None and len(_judges(reward)) == len(reward.by_key()):
        fix = "scheduler.max_timeout limits a whole attempt, with its judge."
        yield "reward.timeout_s", f"reward.timeout_s is for a reward function, and none is set. {fix}"


def _of_best(config: RunConfig) -> Iterator[tuple[str, str]]:
    train, held_out = config.train, [each for each in config.sources.values() if each.data.eval]
    is_scored = train.algorithm == "sft" or any(each.reward.by_key() or each.workflow.may_score for each in held_out)
    for key in (f"train.{name}" for name in ("keep_best", "patience") if getattr(train, name)):
        if not (held_out and is_scored):
            yield key, f"{key} goes by the held-out reward. Set {'a reward' if held_out else 'data.eval'}."
        elif not train.eval_every:
            yield key, f"{key} has no effect while train.eval_every is 0. Set that, say to 10."


def _of_other_models(config: RunConfig) -> Iterator[tuple[str, str]]:
    train, teacher = config.train, config.teacher
    if train.algorithm == "distill" and not (teacher.name or teacher.context):
        yield "train.algorithm", 'train.algorithm is "distill". Add [teacher], with the name of its model or a context.'
    if train.algorithm != "distill" and (teacher.name or teacher.url or teacher.context):
        yield "teacher.name", '[teacher] has no effect unless train.algorithm is "distill".'
    if teacher.context:
        for name in (each for each in _OF_ANOTHER_MODEL if getattr(teacher, each) != getattr(TeacherConfig(), each)):
            why = "With a context, the teacher is the student's own model"
            yield f"teacher.{name}", f"teacher.context and teacher.{name} are both set. {why}: leave one out."
        try:
            placeholders(teacher.context)
        except ValueError as error:
            yield "teacher.context", f"teacher.context has a brace that is not a column's. {error}."
    for section, model in config.other_models.items():
        if model.url and (fault := url_fault(model.url)):
            yield f"{section}.url", f"{section}.url {fault}"


def url_fault(url: str) -> str | None:
    """What is wrong with an API's address, as the end of a sentence."""
    form = 'Write it as "http://host:8000/v1", with no key in it.'
    return None if _URL.fullmatch(url) else f"is {quote(url.rpartition('@')[2].partition('?')[0])}. {form}"


def _of_engines(config: RunConfig) -> Iterator[tuple[str, str]]:
    engine, rollout = config.engine, config.rollout
    if engine.kind == "embedded":
        for name in _OF_SERVERS:
            if getattr(engine, name) != getattr(EngineConfig(), name):
                yield f"engine.{name}", f'engine.{name} is for servers. Set engine.kind to "vllm" or "sglang".'
        return
    if not (engine.separate_engines or config.fleet.provider):
        yield "engine.kind", f'engine.kind is "{engine.kind}". Set engine.replicas to start servers, or engine.urls.'
    for url in engine.urls:
        if not _URL.fullmatch(url):
            form = 'Write each as "http://host:8000", and put a key into TIDEMILL_SERVER_KEY.'
            yield "engine.urls", f"engine.urls has {quote(url.rpartition('@')[2])}. {form}"
    if len({url.rstrip("/").removesuffix("/v1") for url in engine.urls}) < len(engine.urls):
        yield "engine.urls", "engine.urls has the same server twice."
    if engine.colocate and (fault := _of_colocation(config)):
        yield "engine.colocate", f"engine.colocate is set, {fault}"
    if engine.weight_sync == "broadcast":
        for applies, why in (
            (config.model.lora.rank, "an adapter is small, and servers load it from a file"),
            (engine.colocate, "NCCL can't send between two processes on one GPU, as engine.colocate has them"),
            (engine.urls, "that is only for servers that the run starts, and not for those of engine.urls"),
        ):
            if applies:
                yield "engine.weight_sync", f'engine.weight_sync is "broadcast", but {why}. Leave it out.'

    sampling = Sampling(temperature=rollout.temperature, top_p=rollout.top_p, top_k=rollout.top_k)
    if reason := BACKENDS[engine.kind].unsupported_reason(sampling):
        yield "engine.kind", f"[rollout]: {reason}"


def _of_colocation(config: RunConfig) -> str | None:
    engine, train, fleet = config.engine, config.train, config.fleet
    if train.max_staleness:
        return "so nothing samples while the trainer works. Set train.max_staleness to 0."
    if engine.urls:
        return "which is for the servers that the run starts. Leave out engine.urls, and set engine.replicas."
    if fleet.provider and plan_node(config).engines:
        return "so the servers are on the trainer's GPUs, and not on a fleet's. Set fleet.engines_per_node to 0."
    if not 1 <= (needed := engine.replicas * engine.gpus) <= train.ranks:
        return (
            f"and engine.replicas times engine.gpus is {needed}. It must be from 1 to train.ranks, which is "
            f"{train.ranks}: each rank has one GPU to share."
        )
    return None
