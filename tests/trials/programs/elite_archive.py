"""Evolve policies without gradients, keeping the best one for each kind of behaviour."""

import copy
import random

import torch
from torch import nn

torch.manual_seed(0)
random.seed(0)
torch.set_grad_enabled(False)
GRID = 6
observations = torch.randn(32, 256)


def mutate(parent):
    child = copy.deepcopy(parent)
    for parameter in child.parameters():
        parameter.mul_(0.8).add_(torch.randn_like(parameter), alpha=0.04)
    return child


def evaluate(policy):
    actions = policy(observations)
    behaviour = (actions[0, :2] * 2).sigmoid()
    cell = tuple((behaviour * GRID).long().clamp(max=GRID - 1).tolist())
    return cell, -(actions - observations[:, :4]).square().mean().item()


founder = nn.Sequential(nn.Linear(256, 768), nn.Tanh(), nn.Linear(768, 4))
cell, fitness = evaluate(founder)
archive = {cell: (fitness, founder)}
for generation in range(1, 601):
    child = mutate(random.choice(list(archive.values()))[1])
    cell, fitness = evaluate(child)
    if cell not in archive or fitness > archive[cell][0]:
        archive[cell] = (fitness, child)
    if generation % 150 == 0:
        print(f"generation {generation}: {len(archive)} of {GRID**2} cells filled")
