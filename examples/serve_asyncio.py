"""Concurrent asyncio tasks that share one batch: `python examples/serve_asyncio.py`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import batchspec


class Service:
    """Steps an engine in a thread of its own, for as long as any task waits for tokens."""

    def __init__(self, engine):
        self._engine = engine
        self._thread = ThreadPoolExecutor(1)
        self._queues = {}
        self._stepping = None

    async def stream(self, prompt, **settings):
        """Yields each `Update`. Cancelling the task, or closing the stream, aborts the request."""
        index = self._engine.add(prompt, **settings, num_return_sequences=1)  # a bad request raises here
        queue = self._queues[index] = asyncio.Queue()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step())
        try:
            while True:
                update = await queue.get()
                if isinstance(update, Exception):
                    raise update
                yield update
                if update.result:
                    return
        finally:
            del self._queues[index]
            self._engine.abort(index)  # does nothing if it has finished

    async def generate(self, prompt, **settings):
        async with aclosing(self.stream(prompt, **settings)) as updates:
            return [update async for update in updates][-1].result

    async def aclose(self):
        """Waits for the requests that are left."""
        if self._stepping:
            await self._stepping
        self._thread.shutdown()

    async def _step(self):
        try:
            while self._engine.num_unfinished:
                for update in await asyncio.get_running_loop().run_in_executor(
                    self._thread, self._engine.step
                ):
                    if update.index in self._queues:
                        self._queues[update.index].put_nowait(update)
        except Exception as error:
            for queue in self._queues.values():
                queue.put_nowait(error)


async def main(decoder, patience=1.0):
    async def ask(question, delay, timeout, **settings):
        await asyncio.sleep(delay)
        try:
            chat = [{"role": "user", "content": question}]
            result = await asyncio.wait_for(service.generate(chat, **settings), timeout)
            print(f"{question} {result.text!r}")
        except asyncio.TimeoutError:
            print(f"{question} (cancelled)")

    with decoder.engine(max_new_tokens=24) as engine:
        async with aclosing(Service(engine)) as service:
            await asyncio.gather(
                ask("Write a long story.", 0, patience, max_new_tokens=1000),
                ask("What is the capital of France?", 0, None),
                ask("Name three colours.", patience / 2, None),  # joins the running batch
            )


if __name__ == "__main__":
    asyncio.run(main(batchspec.Decoder.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "ngram")))
