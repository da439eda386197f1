"""Each step starts 64 tasks that wait for an event that never comes. No line of this file runs
inside them. With `fixed`, the event is set and they finish."""

import asyncio
import sys

import torch

FIXED = "fixed" in sys.argv


async def main():
    model = torch.nn.Linear(64, 1).requires_grad_(False)
    stopping = asyncio.Event()
    if FIXED:
        stopping.set()
    for _ in range(60):
        model(torch.randn(8, 64))
        for _ in range(64):
            asyncio.create_task(stopping.wait())  # noqa: RUF006
        await asyncio.sleep(0)


asyncio.run(main())
