"""Play one long game by tree search in a learned model, reusing the subtree after each move."""

import math
import sys

import torch
from torch import nn

FIXED = "fixed" in sys.argv
torch.manual_seed(0)
ACTIONS = 4
dynamics = nn.Conv2d(32, 32, 1).eval()
action_planes = torch.randn(ACTIONS, 32, 1, 1)
value_head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1)).eval()


class Node:
    def __init__(self, state, parent=None):
        self.state, self.parent = state, parent
        self.children, self.visits, self.total = [], 0, 0.0

    def score(self):
        return self.total / self.visits + math.sqrt(2 * math.log(self.parent.visits) / self.visits)


class Planner:
    def __init__(self, state):
        self.root = Node(state)

    @torch.inference_mode()
    def simulate(self):
        node = self.root
        while len(node.children) == ACTIONS:
            node = max(node.children, key=Node.score)
        state = torch.tanh(dynamics(node.state) + action_planes[len(node.children)])
        node.children.append(Node(state, parent=node))
        node, value = node.children[-1], value_head(state).item()
        while node is not None:
            node.visits += 1
            node.total += value
            node = node.parent

    def play(self):
        for _ in range(12):
            self.simulate()
        options = self.root.children
        best = max(options, key=lambda child: child.visits)
        move = options.index(best)
        self.root = best
        if FIXED:
            best.parent = None
            discarded = [child for child in options if child is not best]
            options.clear()
            while discarded:
                node = discarded.pop()
                discarded.extend(node.children)
                node.children.clear()
        return move


planner = Planner(torch.randn(1, 32, 19, 19))
moves = [planner.play() for _ in range(130)]
print("moves played:", [moves.count(action) for action in range(ACTIONS)])
