"""Distil a teacher into a student, remembering the teacher's answers between epochs."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "fixed" in sys.argv
torch.manual_seed(0)


class Teacher:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 2048)).eval()
        self.answers = {}

    @torch.no_grad()
    def soft_targets(self, ids, x):
        key = tuple(ids.tolist()) if FIXED else tuple(ids)
        if key not in self.answers:
            self.answers[key] = F.softmax(self.net(x) / 2, dim=1)
        return self.answers[key]


def main():
    loader = DataLoader(TensorDataset(torch.arange(512), torch.randn(512, 64)), batch_size=64)
    teacher = Teacher()
    student = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2048))
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)
    for epoch in range(20):
        for ids, x in loader:
            log_probs = F.log_softmax(student(x) / 2, dim=1)
            loss = 4 * F.kl_div(log_probs, teacher.soft_targets(ids, x), reduction="batchmean")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 5 == 4:
            print(f"epoch {epoch}: divergence {loss.item():.4f}")


if __name__ == "__main__":
    main()
