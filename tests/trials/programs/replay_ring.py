"""Healthy. DQN writes into a replay ring of 50 MiB that is allocated once with `np.zeros`. Resident
memory climbs as its pages are first written, until the ring wraps after 800 of 2,000 moves."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

OBSERVATION = 8192


class Corridor:
    def __init__(self, rng):
        self.views = rng.normal(size=(12, OBSERVATION)).astype(np.float32)

    def reset(self):
        self.position, self.moves = 6, 0
        return self.views[self.position]

    def step(self, action):
        self.position += 2 * action - 1
        self.moves += 1
        done = self.position in (0, 11) or self.moves == 40
        return self.views[self.position], float(self.position == 11), done


class Replay:
    def __init__(self, capacity):
        self.columns = [
            np.zeros((capacity, OBSERVATION), dtype=np.float32),
            np.zeros(capacity, dtype=np.int64),
            np.zeros(capacity, dtype=np.float32),
            np.zeros((capacity, OBSERVATION), dtype=np.float32),
            np.zeros(capacity, dtype=bool),
        ]
        self.capacity = capacity
        self.added = 0

    def add(self, *transition):
        for column, value in zip(self.columns, transition, strict=True):
            column[self.added % self.capacity] = value
        self.added += 1

    def sample(self, rng, count):
        rows = rng.integers(min(self.added, self.capacity), size=count)
        return [torch.from_numpy(column[rows]) for column in self.columns]


def learn(online, target, optimizer, batch):
    states, actions, rewards, following, done = batch
    with torch.no_grad():
        wanted = rewards + 0.95 * target(following).amax(1) * ~done
    loss = F.smooth_l1_loss(online(states).gather(1, actions[:, None])[:, 0], wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    env, replay = Corridor(rng), Replay(800)
    online = nn.Sequential(nn.Linear(OBSERVATION, 8), nn.ReLU(), nn.Linear(8, 2))
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), lr=1e-4)
    returns = []
    state = env.reset()
    for move in range(2000):
        if rng.random() < max(0.1, 1 - move / 1000):
            action = int(rng.integers(2))
        else:
            with torch.no_grad():
                action = online(torch.from_numpy(state)).argmax().item()
        following, reward, done = env.step(action)
        replay.add(state, action, reward, following, done)
        state = env.reset() if done else following
        if done:
            returns.append(reward)
        if move >= 64 and move % 8 == 0:
            learn(online, target, optimizer, replay.sample(rng, 16))
        if move % 200 == 0:
            target.load_state_dict(online.state_dict())
    print(f"{len(returns)} episodes, recent return {np.mean(returns[-20:]):.2f}")


if __name__ == "__main__":
    main()
