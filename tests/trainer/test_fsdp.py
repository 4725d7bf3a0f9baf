"""Two real ranks over gloo. Each compares its rows with those of a trainer that has the whole model."""

import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import architectures, sweep, tiny
from tests.trainer.test_options import fresh, with_sgd
from tests.trainer.test_trainer import backward, batch
from tidemill.core.errors import StepInterrupted
from tidemill.model.adapter import add_adapter
from tidemill.model.config import LoraConfig, ModelConfig
from tidemill.model.language_model import LanguageModel, load_model
from tidemill.model.loading.placing import Destination, Shard
from tidemill.model.loading.saving import save_module
from tidemill.model.weights import Buckets, write_bucket
from tidemill.trainer import checkpoint
from tidemill.trainer.config import TrainerConfig
from tidemill.trainer.optimizer import trained_parameters
from tidemill.trainer.ranks.fsdp import FsdpRank, join_process_group
from tidemill.trainer.trainer import Trainer
from tidemill.trainer.updates import plan_updates

CPU = torch.device("cpu")


def join(place, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    join_process_group(place, rank, 2, CPU)


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    place, spawning = tmp_path_factory.mktemp("ranks") / "rendezvous", multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawning, join, (place, rank)) for rank in range(2)]

    def run(function, *arguments, **options):
        futures = [pool.submit(function, *arguments, **options) for pool in pools]
        return [future.result(120) for future in futures]

    yield run
    for process in [process for pool in pools for process in pool._processes.values()]:
        process.kill()


def own_shard():
    return Shard(torch.distributed.get_rank(), 2)


def pair(kind="llama", rank=0, dtype=torch.float32, tied=False, offload=False, **options):
    """A sharded trainer and a whole one. 61 tokens don't divide evenly between the ranks."""

    def make(is_sharded):
        adapter = add_adapter(module := tiny.module(kind, tie_word_embeddings=tied), LoraConfig(rank=rank))
        model = LanguageModel(module, dtype, adapter, Destination(shard=own_shard() if is_sharded else None))
        config = TrainerConfig(**options, offload=offload and is_sharded)
        return Trainer(model, config, FsdpRank(model, offloads=offload) if is_sharded else None)

    return make(True), make(False)


def own_part(trainer, samples):
    """The samples and the updates of this rank: rank 0 has the rollouts with even numbers."""
    own = [each for each in samples if each.rollout % trainer.rank.world_size == trainer.rank.index]
    updates = plan_updates(samples, trainer._config, 1)
    return own, [{each.rollout: update[each.rollout] for each in own if each.rollout in update} for update in updates]


def step(trainer, samples, learning_rate):
    return trainer.step(*own_part(trainer, samples), learning_rate)


def assert_rows_agree(sharded, whole, pick, tolerance):
    ours, expected = [], []
    for name, parameter in trained_parameters(sharded._model).items():
        first, rows = sharded.rank.first_row(parameter), pick(name, sharded.optimizer.weights[name], 0)
        ours.append(rows.flatten())
        expected.append(pick(name, whole.optimizer.weights[name], 1)[first : first + len(rows)].flatten())
    ours, expected = torch.cat(ours), torch.cat(expected)
    assert expected.norm() > 0 and (ours - expected).norm() <= tolerance * expected.norm()


def gradients(samples, tolerance=1e-5, **options):
    sharded, whole = pair(**options)
    own, (update,) = own_part(sharded, samples)
    ours, expected = sharded.backward(own, update), backward(whole, samples)
    assert_rows_agree(sharded, whole, lambda name, weight, side: weight.grad, tolerance)
    for name in ("loss", "entropy", "clip_fraction", "logprob_gap", "tokens"):
        assert ours[name] == pytest.approx(expected[name], abs=10 * tolerance), name
    return ours["micro_batches"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tied": True, "activation_checkpointing": True},
        {"kind": "qwen3_moe"},
        {"kind": "bloom"},
        {"rank": 3},
        {"algorithm": "dapo"},
        {"dtype": torch.bfloat16, "tolerance": 0.03},
    ],
    ids=str,
)
def test_two_ranks_have_the_gradient_of_one(on_both, options):
    on_both(gradients, batch(options.get("kind", "llama")), **options)


def test_the_ranks_may_have_unequal_numbers_of_micro_batches(on_both):
    assert on_both(gradients, [each for each in batch() if each.rollout in (1, 4, 6)][1:], micro_batch_tokens=1) == [
        3,
        3,
    ]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1", "mamba"])
def test_a_dummy_pass_of_one_token_reaches_every_weight_of_a_recurrent_layer(on_both, kind):
    assert on_both(gradients, batch(kind)[:1], 1e-4, kind=kind, activation_checkpointing=True) == [1, 1]


def test_a_rank_may_get_no_rows(on_both):
    assert on_both(gradients, batch()[:1]) == [1, 1]


def gap():
    (sharded, whole), samples = pair(), batch()[:1]
    assert sharded.logprob_gap(own_part(sharded, samples)[0]) == pytest.approx(whole.logprob_gap(samples), rel=1e-4)
    assert whole.logprob_gap(samples)["logprob_gap"] > 0.1 and sharded.logprob_gap([]) == {}


def test_every_rank_knows_the_gap_that_only_one_has_a_sample_for(on_both):
    on_both(gap)


def steps(**options):
    sharded, whole = map(with_sgd, pair(mini_batches=2, epochs=2, kl_coefficient=0.5, max_grad_norm=0.5, **options))
    before = [{name: each.clone() for name, each in side.optimizer.weights.items()} for side in (sharded, whole)]
    for _ in range(2):
        ours, expected = step(sharded, fresh(), 0.05), step(whole, fresh(), 0.05)
    assert_rows_agree(sharded, whole, lambda name, weight, side: weight.detach() - before[side][name], 1e-3)
    assert expected["kl"] > 1e-5 and expected["grad_norm"] > 0.5
    assert [ours["kl"], ours["grad_norm"]] == pytest.approx([expected["kl"], expected["grad_norm"]], rel=1e-2)


@pytest.mark.parametrize(("rank", "offload"), [(0, False), (3, False), (0, True)])
def test_two_ranks_reach_the_weights_of_one_over_clipped_updates_with_a_kl_penalty(on_both, rank, offload):
    on_both(steps, rank=rank, offload=offload)


def interrupted(after_passes):
    """Only the last rank hears of it. Returns whether each trainer has finished its step all the same."""
    options, finished = {"epochs": 2, "kl_coefficient": 0.5, "micro_batch_tokens": 1}, []
    for trainer, undisturbed in zip(pair(**options), pair(**options), strict=True):
        interrupt, passes = threading.Event(), []

        def count(*_, trainer=trainer, interrupt=interrupt, passes=passes):
            passes.append(torch.is_grad_enabled())
            has_updated = any(state["step"] for state in trainer.optimizer._adam.state.values())
            is_due = has_updated if after_passes is None else sum(passes) >= after_passes
            if is_due and trainer.rank.index == trainer.rank.world_size - 1:
                interrupt.set()

        trainer._model.module.get_input_embeddings().register_forward_hook(count)
        try:
            with trainer.interruptible(interrupt):
                step(trainer, fresh(), 0.01)
            finished.append(True)
        except StepInterrupted:
            assert sum(passes) == after_passes
            step(trainer, fresh(), 0.01)
            finished.append(False)
        step(undisturbed, fresh(), 0.01)
        torch.testing.assert_close(trainer.optimizer.weights, undisturbed.optimizer.weights, rtol=0, atol=0)
    return finished


@pytest.mark.slow
@pytest.mark.parametrize("after_passes", [0, 2, None], ids=["as the reference", "going backward", "after an update"])
def test_an_interrupted_step_leaves_no_trace_on_any_rank_or_else_is_finished(on_both, after_passes):
    assert on_both(interrupted, after_passes) == [[after_passes is None] * 2] * 2


def resumes(folder):
    (sharded, whole), (from_one, from_two) = pair(), pair()
    own = folder / f"one-{sharded.rank.index}"
    own.mkdir()
    for trainer, place in ((sharded, folder), (whole, own)):
        step(trainer, fresh(), 1e-3)
        trainer.optimizer.begin_save(place).result()
    torch.distributed.barrier()
    from_one.optimizer.load(own)
    from_two.optimizer.load(folder)
    for trainer in (sharded, whole, from_one, from_two):
        step(trainer, fresh()[2:], 1e-3)  # with other gradients, so that Adam's memory matters
    start = dict(tiny.module().named_parameters())

    def change(name, weight, side):
        first = 0 if side else sharded.rank.first_row(start[name])
        return (weight - start[name][first : first + len(weight)]).detach()

    for first, second in ((sharded, whole), (from_one, whole), (sharded, from_two)):
        assert_rows_agree(first, second, change, 1e-3)


def test_a_checkpoint_resumes_on_another_number_of_ranks(on_both, tmp_path):
    on_both(resumes, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("weights*")) == [
        "weights-00001-of-00002.safetensors",
        "weights-00002-of-00002.safetensors",
    ]
    (tmp_path / "weights-00002-of-00002.safetensors").unlink()
    with pytest.raises(OSError, match="00002-of"), checkpoint.opened(tmp_path, "weights"):
        pass


def gathered():
    (sharded, whole), copy = pair(tied=True), tiny.module(tie_word_embeddings=True)
    for trainer in (sharded, whole):
        step(with_sgd(trainer), fresh(), 0.1)
    buckets = Buckets(sharded._model.module, 1000, gather=sharded.rank.gather)
    for index in range(len(buckets)):
        write_bucket(copy, buckets.read(index))
    torch.testing.assert_close(copy.state_dict(), whole._model.module.state_dict())


def test_the_ranks_give_an_engine_the_whole_model(on_both):
    on_both(gathered)


def trains_and_saves(base, out, lora, dtype):
    config = ModelConfig(name=str(base), device="cpu", dtype=dtype, lora=lora)
    model, options = load_model(base, config, own_shard()), TrainerConfig(algorithm="sft", kl_coefficient=0.1)
    sharded = Trainer(model, replace(options, activation_checkpointing=True), FsdpRank(model))
    whole = Trainer(load_model(base, config), options)
    samples, tolerance = sweep.sampled(whole._model), 1e-3 if dtype == "float32" else 0.1
    for trainer in (sharded, whole):
        step(trainer, samples, 1e-3 if lora.rank else 1e-4)
    samples = sweep.sampled(whole._model)
    weights = sharded.adapter_weights() if lora.rank else list(sharded.checkpoint_weights())
    assert sharded.logprob_gap(own_part(sharded, samples)[0])["logprob_gap"] < tolerance
    if sharded.rank.index:
        return
    if lora.rank:
        model.adapter.save(out, weights, str(base))
        saved = peft.PeftModel.from_pretrained(sweep.plain(base), out)
    else:
        save_module(model.module, out, model.dtype, weights)
        saved = sweep.plain(out, base, "auto")
        assert saved.dtype == model.dtype
    assert sweep.gap(saved, samples) < tolerance < sweep.gap(sweep.plain(base), samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets", "dtype"),
    [
        ("qwen3_5/tied", None, "bfloat16"),
        ("qwen3_5_moe", [], "float32"),
        ("qwen3_moe", [], "bfloat16"),
        ("gemma4", None, "float32"),
        ("gemma3", ["embed_tokens", "lm_head", "q_proj"], "float32"),
        ("gpt_oss", ["router", "gate_up_proj", "down_proj"], "float32"),
        ("deepseek_v3", None, "bfloat16"),
        ("nemotron_h", [], "bfloat16"),
        ("phi3/longrope", None, "float32"),
    ],
)
def test_two_ranks_train_and_save_an_architecture_as_one_does(on_both, name, targets, dtype, tmp_path):
    lora = LoraConfig() if targets is None else LoraConfig(rank=4, targets=targets)
    on_both(trains_and_saves, architectures.save(tmp_path / "base", name), tmp_path / "saved", lora, dtype)


@given(rows=st.integers(1, 9), writers=st.integers(1, 4), data=st.data())
def test_any_rows_come_back_from_any_number_of_files(tmp_path_factory, rows, writers, data):
    folder, tensor = tmp_path_factory.mktemp("shards"), torch.arange(2.0 * rows).view(rows, 2)
    for rank, piece in enumerate(tensor.tensor_split(writers)):
        checkpoint.write_shard(folder, "weights", {"matrix": piece, "step": torch.tensor(7.0)}, rank, writers)
    first = data.draw(st.integers(0, rows))
    count = data.draw(st.integers(0, rows - first))
    with checkpoint.opened(folder, "weights") as saved:
        assert torch.equal(saved.read("matrix", torch.empty(count, 2), first), tensor[first : first + count])
        assert saved.read("step", torch.empty(()), first) == 7
        with pytest.raises(RuntimeError, match=f"has {rows} rows"):
            saved.read("matrix", torch.empty(rows + 1, 2))
