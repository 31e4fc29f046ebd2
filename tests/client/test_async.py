import asyncio

import pytest

from siamfast_client import AsyncClient, InvalidInput, Overloaded, Unavailable
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    assert_same_targets,
    create_reference_tracker,
)


def run_with_client(server, scenario, **options):
    async def run_scenario():
        async with AsyncClient(server.address, **options) as client:
            return await scenario(client)

    return asyncio.run(run_scenario())


async def generate_frames_async(frame_count):
    for image in SCENE.render_frames(frame_count):
        await asyncio.sleep(0)
        yield image


def test_concurrent_sessions_match_in_process_results(server):
    async def track_frames(client, frames):
        async with client.session() as session:
            await session.init_targets(IMAGE, BOXES)
            return [result async for result in session.track_stream(frames)]

    async def scenario(client):
        assert (await client.server_info()).device == "cpu"
        sources = (generate_frames_async(3), SCENE.render_frames(3))
        return await asyncio.gather(*(track_frames(client, frames) for frames in sources))

    tracker = create_reference_tracker()
    tracker.init_targets(IMAGE, BOXES)
    expected = list(tracker.track_stream(SCENE.render_frames(3)))
    for results in run_with_client(server, scenario):
        for result, expected_result in zip(results, expected, strict=True):
            assert_same_targets(result, expected_result)
    server.wait_until_empty()


def test_concurrent_calls_apply_in_call_order(server):
    async def scenario(client):
        session = await client.session()
        return await asyncio.gather(
            session.init_targets(IMAGE, BOXES),
            session.track(IMAGE),
            session.remove_targets([1]),
            session.track(None),
            session.track(IMAGE),
            return_exceptions=True,
        )

    ids, before_removal, _, error, after_removal = run_with_client(server, scenario, encoding="png")
    assert ids.tolist() == before_removal.ids.tolist() == [1, 2]
    assert after_removal.ids.tolist() == [2]
    assert isinstance(error, InvalidInput)


def test_cancelling_a_stream_stops_its_source_and_keeps_the_session(server):
    async def scenario(client):
        frame_sent, source_ended = asyncio.Event(), asyncio.Event()

        async def generate_stalling_frames():
            try:
                yield SMALL_IMAGE
                frame_sent.set()
                await asyncio.Event().wait()
            finally:
                source_ended.set()

        async with client.session() as session:

            async def consume_results():
                return [result async for result in session.track_stream(generate_stalling_frames())]

            consumer = asyncio.create_task(consume_results())
            await frame_sent.wait()
            consumer.cancel()
            await asyncio.wait_for(source_ended.wait(), 60)
            return await session.track(SMALL_IMAGE)

    assert run_with_client(server, scenario).frame_id == 1


def test_rejection_and_timeout_raise(serve):
    server = serve(max_sessions=1)

    async def scenario(client):
        session = await client.session()
        with pytest.raises(Overloaded):
            await client.session()
        with server.engine.block_steps(), pytest.raises(Unavailable, match="within 1 s"):
            await session.track(SMALL_IMAGE)

    run_with_client(server, scenario, timeout_s=1)


def test_cancellation_is_never_swallowed(server):
    async def track_forever(session):
        while True:
            await session.track(SMALL_IMAGE)

    async def scenario(client):
        async with client.session() as session:
            for attempt in range(100):
                task = asyncio.create_task(track_forever(session))
                await asyncio.sleep(attempt % 20 / 4000)
                task.cancel()
                await asyncio.wait([task], timeout=10)
                assert task.cancelled()

    run_with_client(server, scenario)
