"""The bytes that a rank holds at the peak of a training step, by part. No torch.

The factors follow from what transformers' layers keep for their backward pass, and from FSDP2's buffers. The tests hold
them against traces of real steps.
"""

from tidemill.run.memory.job import Job, LayerShape
from tidemill.trainer.config import CHUNK_LOGITS

Parts = dict[str, int]

# In float32: the log-probabilities, their gradient, and that of the logits.
_BYTES_PER_LOGIT = 12
# Of transformers' own chunked delta rule, which computes in float32. Fused kernels take less.
_BYTES_PER_RECURRENT_CHANNEL = 80


def trained_parameters(job: Job) -> int:
    return job.config.model.lora.rank * job.model.adapter_per_rank or job.model.trainable


def trainer_state(job: Job, size: int) -> tuple[Parts, Parts]:
    """What a rank holds on its device, and what it has offloaded, apart from a pass. `size` is that of the dtype."""
    train, is_lora, trained = job.config.train, bool(job.config.model.lora.rank), trained_parameters(job)
    frozen = job.model.parameters - (0 if is_lora else trained)
    reference = trained if train.kl_coefficient and not is_lora else 0
    if train.ranks > 1:
        whole = {"weights": size * frozen + 4 * trained, "gradients": 4 * trained}
        whole |= {"optimiser": 8 * trained, "reference model": 4 * reference}
        shard = {part: amount // train.ranks for part, amount in whole.items()}
        return ({}, shard) if train.offload else (shard, {})
    own = {"weights": size * (frozen + trained), "gradients": 4 * trained}
    has_masters = size != 4 or train.offload
    movable = {"optimiser": (12 if has_masters else 8) * trained, "reference model": size * reference}
    return (own, movable) if train.offload else (own | movable, {})


def micro_batch_tokens(job: Job, device: str) -> int:
    train = job.config.train
    budget = 0 if job.model.is_plain else min(train.micro_batch_tokens_on(device), job.step_tokens // train.ranks)
    return max(budget, job.sequence_tokens)


def pass_peak(job: Job, device: str, size: int) -> Parts:
    """What a forward and backward pass adds, at the highest of its three peaks."""
    model, train, is_lora = job.model, job.config.train, bool(job.config.model.lora.rank)
    tokens, is_sharded = micro_batch_tokens(job, device), train.ranks > 1
    # A norm keeps its input in float32, and its result too if its weight is trained. On a CPU, ours keeps no result.
    norm = 4 if is_lora or (device == "cpu" and size == 4) else 4 + size

    def kept(layer: LayerShape) -> int:
        each = size * layer.kept + norm * layer.normalized + _BYTES_PER_RECURRENT_CHANNEL * layer.recurrent
        merged = size * layer.experts if is_lora and model.adapts_experts else 0  # peft adds the adapter to a copy
        return tokens * (each + (4 + size) * model.holds_scores * model.heads * tokens) + merged

    def backward(layer: LayerShape) -> int:
        gradients = size * layer.experts if model.adapts_experts or not is_lora else 0
        return tokens * size * (2 * layer.widest + model.width) + gradients

    if train.checkpoints_on(device):
        held = tokens * size * model.width * len(model.layers)
        in_layer = held + max(kept(layer) + backward(layer) for layer in model.layers)
    else:
        held = sum(map(kept, model.layers))
        in_layer = held + max(map(backward, model.layers))
    scored = min(tokens, job.rollouts * job.sampled_tokens)
    logits = _BYTES_PER_LOGIT * min(CHUNK_LOGITS[device], scored * model.vocabulary)
    at_logits = held + tokens * model.width * (norm + 3 * size) + logits

    head = 0 if is_lora else size * model.vocabulary * model.width  # its gradient
    peaks = [
        {"activations": at_logits, "buffers": head},
        {"activations": in_layer, "buffers": head},
        {"activations": 0, "buffers": 2 * head},  # as the embedding gets its own
    ]
    if is_sharded:
        layer = max(each.parameters for each in model.layers)
        root = model.parameters - sum(each.parameters for each in model.layers)
        # A gradient is made in the model's dtype, and copied to float32 to be summed over the ranks.
        reduced = 0 if is_lora else size + 4
        peaks[0]["buffers"] += size * (root + layer)
        peaks[1]["buffers"] += size * (root + layer) + max(size, reduced) * layer
        peaks[2]["buffers"] = max(reduced, 2 * size) * root
    return max(peaks, key=lambda parts: sum(parts.values()))
