"""The memory of each of a run's processes, and whether they fit a machine. No torch, and no I/O."""

from dataclasses import dataclass, field

from tidemill.engine.cache_size import (
    CACHE_BYTES_ON_CPU,
    PLAIN_CACHE_TOKENS,
    RESERVED_STATES,
    cache_bytes_on_gpu,
    headroom,
    stored_states,
)
from tidemill.engine.servers import BACKENDS
from tidemill.model.files import FILE_BYTES
from tidemill.run.memory.job import Job, Machine, ModelShape
from tidemill.run.memory.training import Parts, pass_peak, trainer_state

GB = 2**30
"""As a GPU's memory is stated."""
CACHE = "KV cache"

# A process with its libraries loaded: on the host, by its device, and CUDA's context with NCCL's buffers.
_RUNTIME = {"cpu": 0.46 * GB, "cuda": 2.0 * GB}
_CUDA_CONTEXT, _NCCL = 0.75 * GB, 0.75 * GB
# What the allocator holds beyond the tensors of a pass: a share of them, and on the host fragments, up to a limit.
_WASTE, _HEAP_FRAGMENTS = 0.05, GB // 7
_RAY_AND_DRIVER, _RUNNER = 0.55 * GB, 0.2 * GB
_WEIGHTS_IN_TRANSIT = GB // 8  # two buckets
# A server's activations and graphs, its share of a GPU, and what stays there while it sleeps.
_SERVER_WORKSPACE, _SERVER_SHARE, _SLEEPING_SERVER = 3 * GB, 0.9, 2 * GB


@dataclass
class Process:
    name: str
    count: int
    device: Parts
    """On each of its GPUs. Empty for a process on the CPU."""
    host: Parts
    least_cache: int = 0
    """The room that the cache needs on a GPU, where it takes more if that is free."""
    in_turns: Parts = field(default_factory=dict)
    """Those parts that are freed while the cache is in use."""

    def peak(self, parts: Parts) -> int:
        """Of `device` or `host`."""
        return sum(parts.values()) - min(parts.get(CACHE, 0), sum(self.in_turns.values()))

    @property
    def device_need(self) -> int:
        return self.peak(self.device | ({CACHE: self.least_cache} if self.least_cache else {}))


@dataclass
class Estimate:
    machine: Machine
    processes: list[Process]
    gpus: int
    """How many the run needs."""
    device_need: int
    """On the fullest GPU, with no more cache than the longest sequence takes."""

    @property
    def host_need(self) -> int:
        return sum(each.count * each.peak(each.host) for each in self.processes)

    @property
    def shortfall(self) -> str | None:
        """Why it doesn't fit, as a clause. None if it does."""
        machine = self.machine
        if self.gpus > machine.gpus:
            return f"it needs {self.gpus} GPUs, not {machine.gpus}"
        if self.device_need > machine.gpu_bytes:
            return f"it needs {gigabytes(self.device_need)} on a GPU of {gigabytes(machine.gpu_bytes)}"
        if machine.host_bytes and self.host_need > machine.host_bytes:
            return f"it needs {gigabytes(self.host_need)} of the host's {gigabytes(machine.host_bytes)}"
        return None


def estimate(job: Job, machine: Machine) -> Estimate:
    config, engine = job.config, job.config.engine
    models = {section: each for section, each in config.other_models.items() if section in job.others and not each.url}
    on_gpu = [section for section, each in models.items() if machine.gpus and each.device != "cpu"]
    ranks, engine_gpus = config.train.ranks, engine.replicas * engine.gpus
    gpus = (max(ranks, engine_gpus) if engine.colocate else ranks + engine_gpus) if machine.gpus else 0
    sharing = on_gpu[max(0, machine.gpus - gpus) :]  # these are on the first rank's GPU

    trainer, engines = _trainer(job, machine, bool(sharing)), []
    if engine.replicas and engine.kind == "embedded":
        engines.append(_engine("engine", engine.replicas, job, job.model, config.model.dtype, machine, False))
    elif engine.replicas:
        engines.append(_server(job, machine))
    others = {
        section: _engine(section, 1, job, job.others[section], each.dtype, place, section in sharing)
        for section, each in models.items()
        for place in [machine if section in on_gpu else Machine(0)]
    }
    first = trainer.device_need
    if engine.colocate and machine.gpus and engines:
        held = trainer_state(job, _size(config.model.dtype, machine))[0]
        trainer.host["while the server samples"] = sum(held.values()) - held.get("gradients", 0)
        first = max(first + _SLEEPING_SERVER, engines[0].device_need)
    first += sum(others[section].device_need for section in sharing)

    runners = 0 if config.fleet.provider else config.scheduler.runner_per_model * max(1, engine.separate_engines)
    rest = Process("Ray and runners", 1, {}, {"runtime": int(_RAY_AND_DRIVER + runners * _RUNNER)})
    processes = [trainer, *engines, *others.values(), rest]
    return Estimate(machine, processes, gpus, max(first, *(each.device_need for each in processes)))


def gigabytes(amount: float) -> str:
    return f"{amount / GB:,.1f} GB"


def _size(dtype: str, machine: Machine) -> int:
    return 2 if dtype == "bfloat16" or (dtype == "auto" and machine.gpus and machine.has_bfloat16) else 4


def _trainer(job: Job, machine: Machine, shares_gpu: bool) -> Process:
    config, device, size = job.config, "cuda" if machine.gpus else "cpu", _size(job.config.model.dtype, machine)
    (held, offloaded), passing = trainer_state(job, size), pass_peak(job, device, size)
    tensors = sum(passing.values())
    passing["buffers"] += int(_WASTE * tensors) + min(2 * tensors, _HEAP_FRAGMENTS) * (device == "cpu")
    in_turns, host = passing | {"gradients": held.get("gradients", 0)}, {"runtime": int(_RUNTIME[device])}
    if device == "cpu":
        parts = {part: held.get(part, 0) + offloaded.get(part, 0) for part in held | offloaded}
        process = Process("trainer", config.train.ranks, {}, parts | passing | host, in_turns=in_turns)
    else:
        context = {"runtime": int(_CUDA_CONTEXT + _NCCL * (config.train.ranks > 1))}
        # A weight is read in float32, and the first rank fills a file as it saves.
        saved = 0 if config.model.lora.rank else min(FILE_BYTES, size * job.model.parameters) // config.train.ranks
        host["buffers"] = max(6 * job.model.largest_weight, saved)
        process = Process("trainer", config.train.ranks, held | passing | context, offloaded | host, in_turns=in_turns)
    if config.train.ranks == 1 and not config.engine.separate_engines:
        used = sum(process.device.values()) - sum(in_turns.values())
        _add_cache(process, job, job.model, size, machine, used, shares_gpu)
    return process


def _engine(name: str, count: int, job: Job, model: ModelShape, dtype: str, machine: Machine, shares: bool) -> Process:
    size, is_teacher = _size(dtype, machine), name == "teacher"
    # A teacher scores whole sequences, and keeps no cache.
    tokens = job.sequence_tokens if is_teacher or model.is_plain else job.config.engine.max_step_tokens
    widest = max(layer.widest for layer in model.layers)
    activations = min(tokens, job.step_tokens) * size * (3 * widest + 4 * model.width)
    logits = 12 * min(model.vocabulary * (job.sampled_tokens if is_teacher else job.rollouts), 2**28)
    own = {"weights": size * model.parameters, "activations": activations + logits}
    # A replica is sent its weights, and the others read theirs in float32.
    arriving = min(own["weights"], _WEIGHTS_IN_TRANSIT) if name == "engine" else 6 * model.largest_weight
    if machine.gpus:
        host = {"buffers": arriving, "runtime": int(_RUNTIME["cuda"])}
        process = Process(name, count, own | {"runtime": int(_CUDA_CONTEXT)}, host)
    else:
        process = Process(name, count, {}, own | {"buffers": arriving, "runtime": int(_RUNTIME["cpu"])})
    if not is_teacher:
        _add_cache(process, job, model, size, machine, own["weights"] + int(_CUDA_CONTEXT), shares)
    return process


def _add_cache(
    process: Process, job: Job, model: ModelShape, size: int, machine: Machine, used: int, shares_gpu: bool
) -> None:
    """It grows with the tokens in flight, up to its limit, and must hold the longest sequence."""
    each, config = size * model.cached, job.config
    room = cache_bytes_on_gpu(machine.gpu_bytes, used, is_shared=shares_gpu) if machine.gpus else CACHE_BYTES_ON_CPU
    state, most_states, states = 4 * model.state, 0, 0
    if state and not model.is_plain:
        most_states = stored_states(room, state, config.engine.max_sequences)
        # A rollout has one state, and a second during a burst. Each of an episode's turns leaves another.
        per_rollout = 1 + bool(machine.gpus) + (job.sampled_tokens // config.rollout.max_new_tokens) * job.has_episodes
        in_step = job.rollouts * per_rollout + config.train.tasks_per_step
        states = min(most_states, RESERVED_STATES + in_step * (1 + config.train.max_staleness) // process.count)
    usual = PLAIN_CACHE_TOKENS if model.is_plain else (room - state * most_states) // each
    wanted = job.step_tokens * (1 + config.train.max_staleness) // process.count
    tokens = max(job.sequence_tokens, min(wanted, config.engine.cache_tokens or usual))
    (process.device if machine.gpus else process.host)[CACHE] = each * tokens + state * states
    if machine.gpus and not (config.engine.cache_tokens or model.is_plain):
        process.least_cache = each * job.sequence_tokens + headroom(machine.gpu_bytes)
        process.least_cache += state and state * stored_states(0, state, 1)


def _server(job: Job, machine: Machine) -> Process:
    config, size = job.config, _size(job.config.model.dtype, machine)
    weights = size * job.model.parameters // config.engine.gpus
    least = size * job.model.cached * job.context // config.engine.gpus  # it won't start with less
    if not machine.gpus:
        return Process("server", config.engine.replicas, {}, {"weights": weights, CACHE: least, "runtime": 2 * GB})
    share = BACKENDS[config.engine.kind].shared_memory_flag[1] if config.engine.colocate else _SERVER_SHARE
    unused = int((1 - share) * machine.gpu_bytes)
    own = {"weights": weights, "activations": _SERVER_WORKSPACE, "left free": unused}
    cache = max(least, machine.gpu_bytes - sum(own.values()))
    host = {"runtime": int(2 * _RUNTIME["cuda"] * config.engine.gpus)}
    if config.engine.colocate and config.model.lora.rank:
        host["weights"] = size * job.model.parameters  # while it sleeps
    return Process("server", config.engine.replicas, own | {CACHE: cache}, host, least_cache=least)
