"""The example that serves asyncio tasks from one engine."""

import asyncio
from contextlib import aclosing

import pytest

import batchspec
from batchspec.compare import plain_generate
from examples import serve_asyncio
from tests import tiny_chat

PROMPTS = [[5, 6, 7], [9] * 11, [40, 2, 17, 80], [200, 3]]


@pytest.fixture(scope="module")
def target():
    model = tiny_chat.model()
    model.generation_config.eos_token_id = None
    return model


def serve(target, scenario):
    async def run():
        with batchspec.Decoder(target, tiny_chat.model(seed=1)).engine(max_new_tokens=12) as engine:
            async with aclosing(serve_asyncio.Service(engine)) as service:
                outcome = await asyncio.wait_for(scenario(service, engine), 60)
            return outcome, engine.num_unfinished, engine.stats

    return asyncio.run(run())


def test_tasks_share_rounds_and_get_their_own_answers(target):
    async def scenario(service, _):
        first = await service.generate(PROMPTS[0])  # after which the stepping stops, and must start again
        return [first, *await asyncio.gather(*map(service.generate, PROMPTS[1:]))]

    results, unfinished, stats = serve(target, scenario)
    assert [result.token_ids for result in results] == plain_generate(target, PROMPTS, 1, 12)
    assert unfinished == 0 and stats.rounds < 3 * 12


def test_a_cancelled_task_and_a_bad_request_disturb_no_other(target):
    async def scenario(service, _):
        started = asyncio.Event()

        async def endless():
            async for _ in service.stream(PROMPTS[0], max_new_tokens=2000):
                started.set()

        task = asyncio.create_task(endless())
        await started.wait()
        other = asyncio.create_task(service.generate(PROMPTS[1]))
        with pytest.raises(ValueError):
            await service.generate(PROMPTS[2], max_new_tokens=-1)
        task.cancel()
        return await other

    result, unfinished, stats = serve(target, scenario)
    assert [result.token_ids] == plain_generate(target, PROMPTS[1:2], 1, 12)
    assert unfinished == 0 and stats.num_generated_tokens < 200


def test_a_failed_round_reaches_every_task(target):
    async def scenario(service, engine):
        engine.step = lambda: 1 / 0
        return await asyncio.gather(*map(service.generate, PROMPTS), return_exceptions=True)

    assert [type(error) for error in serve(target, scenario)[0]] == [ZeroDivisionError] * len(PROMPTS)


def test_its_main_answers_two_and_cancels_one(target, capsys):
    decoder = batchspec.Decoder(target, "ngram", tokenizer=tiny_chat.tokenizer())
    asyncio.run(serve_asyncio.main(decoder, patience=0.001))
    lines = capsys.readouterr().out.split("\n")[:-1]
    assert len(lines) == 3 and [line for line in lines if "cancelled" in line] == [
        "Write a long story. (cancelled)"
    ]
