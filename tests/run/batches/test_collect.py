from types import SimpleNamespace
from unittest import mock

from tidemill.run.batches.collect import RolloutCollector


async def test_a_step_s_rows_are_cleared_twice_but_never_while_in_use_or_after_a_roll_back():
    async def cleared(step, *in_use, started=()):
        for each in started:
            await collector.sample(SimpleNamespace(step=each))
        client.reset_mock()
        await collector.clear(step, in_use)
        return sorted(call.kwargs["global_step"] for call in client.clear_async.call_args_list)

    client = mock.AsyncMock()
    store = SimpleNamespace(use=lambda work: work(client))
    collector = RolloutCollector(mock.Mock(), mock.Mock(), store, mock.Mock(), mock.Mock())
    collector.sampler = mock.AsyncMock()
    assert await cleared(1, started=[1, 2, 3, 4]) == [1]
    assert await cleared(2, 2) == [1]
    assert await cleared(3) == [2, 3]
    assert await cleared(4) == [2, 3, 4]
    assert await cleared(3, started=[3, 4, 5]) == [3]
