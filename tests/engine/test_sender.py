import pytest
import torch

from tidemill.engine.servers.sender import Channel, buckets


def test_buckets_hold_every_weight_whole_and_in_order():
    weights = [(str(size), torch.zeros(size, 2).T) for size in (1, 2, 30, 3, 4)]
    parts = [*buckets(weights, bucket_bytes=24)]
    assert [[name for name, _ in part] for part in parts] == [["1", "2"], ["30"], ["3"], ["4"]]
    assert all(weight.is_contiguous() for part in parts for _, weight in part)


@pytest.mark.gpu
@pytest.mark.parametrize("by_nccl_id", [False, True])
def test_a_channel_runs_on_nccl(by_nccl_id):
    """With no workers, since they would need a second GPU."""
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    channel = Channel(torch.device("cuda"), "127.0.0.1", 0, by_nccl_id=by_nccl_id)
    channel.send([("weight", torch.ones(4, device="cuda"))])
    channel._thread.submit(torch.cuda.synchronize).result()
    assert channel._group is not None, "a failure would have aborted it"
    assert len(channel.rendezvous.nccl_id) == (128 if by_nccl_id else 0)
    channel.close()
