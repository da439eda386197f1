"""Policy gradient from pixels. Each of 90 episodes fills a new rollout buffer of 1 MiB, and its
summary keeps the last frame as a NumPy view, which pins the whole buffer. With `fixed`, the
summary keeps a copy of the frame, of 1 KiB."""

import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

FIXED = "fixed" in sys.argv
MAX_STEPS = 1024
SIZE = 16


@dataclass
class Summary:
    reward: float
    length: int
    last_frame: np.ndarray


class Catch:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.row = int(self.rng.integers(0, 8))
        self.column = int(self.rng.integers(0, SIZE))
        self.paddle = SIZE // 2
        return self.render()

    def render(self):
        frame = np.zeros((SIZE, SIZE), dtype=np.float32)
        frame[self.row, self.column] = 1
        frame[-1, self.paddle] = -1
        return frame

    def step(self, action):
        self.paddle = min(max(self.paddle + action - 1, 0), SIZE - 1)
        self.row += 1
        return self.render(), -abs(self.paddle - self.column) / SIZE, self.row == SIZE - 1


def play_episode(env, policy, optimizer):
    frames = torch.zeros(MAX_STEPS, SIZE, SIZE)
    log_probs, rewards = [], []
    frames[0] = torch.from_numpy(env.reset())
    for t in range(1, MAX_STEPS):
        choice = Categorical(logits=policy(frames[t - 1].flatten().clone()))
        action = choice.sample()
        frame, reward, done = env.step(action.item())
        frames[t] = torch.from_numpy(frame)
        log_probs.append(choice.log_prob(action))
        rewards.append(reward)
        if done:
            break
    returns = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    optimizer.zero_grad()
    (-(torch.stack(log_probs) * (returns - returns.mean())).mean()).backward()
    optimizer.step()
    last_frame = frames[t].numpy()
    return Summary(sum(rewards), t, last_frame.copy() if FIXED else last_frame)


def main():
    torch.manual_seed(0)
    env = Catch(seed=0)
    policy = nn.Sequential(nn.Linear(SIZE * SIZE, 32), nn.Tanh(), nn.Linear(32, 3))
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    summaries = []
    for _ in range(90):
        summaries.append(play_episode(env, policy, optimizer))
    worst = min(summaries, key=lambda summary: summary.reward)
    print(f"worst reward {worst.reward:.2f}, paddle at {worst.last_frame[-1].argmin()}")


if __name__ == "__main__":
    main()
