"""Denoise audio clips in an asyncio service that gives up on a clip when told to shut down."""

import asyncio
import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv
torch.manual_seed(0)


class Service:
    def __init__(self):
        self.model = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2), nn.Tanh(), nn.Conv1d(4, 1, 1))
        self.stopping = asyncio.get_running_loop().create_future()

    async def denoise(self, clip):
        await asyncio.sleep(0.001)
        with torch.no_grad():
            return self.model(clip)

    async def handle(self, clip):
        job = asyncio.create_task(self.denoise(clip))

        def abort(_):
            job.cancel()

        self.stopping.add_done_callback(abort)
        try:
            return await job
        finally:
            if FIXED:
                self.stopping.remove_done_callback(abort)


async def client(service, clips):
    energy = 0.0
    for _ in range(clips):
        cleaned = await service.handle(torch.randn(1, 1, 64_000))
        energy += cleaned.square().mean().item()
    return energy / clips


async def main():
    service = Service()
    energies = await asyncio.gather(*(client(service, 80) for _ in range(3)))
    print(f"mean energy {sum(energies) / 3:.4f}")
    service.stopping.set_result(None)


asyncio.run(main())
