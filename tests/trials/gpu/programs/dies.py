"""Dies of the trouble named: leak, spike, first, fragments, label, token."""

import sys

import torch
from torch import nn

trouble = sys.argv[1]
if trouble == "fragments":
    torch.cuda.set_per_process_memory_fraction(
        (4 << 30) / torch.cuda.get_device_properties(0).total_memory
    )
embed, head = (
    nn.Embedding(1000, 4096).cuda(),
    nn.Sequential(nn.Linear(4096, 4096), nn.Tanh(), nn.Linear(4096, 10)).cuda(),
)
optimizer = torch.optim.Adam([*embed.parameters(), *head.parameters()])
kept = []
for step in range(400):
    rows = 8192
    if (trouble, step) in (("spike", 70), ("first", 0)):
        rows = 2_000_000
    tokens, labels = (
        torch.randint(1000, (rows,), device="cuda"),
        torch.randint(10, (rows,), device="cuda"),
    )
    if (trouble, step) == ("label", 70):
        labels[3] = 10
    if (trouble, step) == ("token", 70):
        tokens[3] = 1000
    nn.functional.cross_entropy(head(embed(tokens)), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
    if trouble == "leak":
        kept.append(head(embed(tokens)).mean().cpu())
    if trouble == "fragments" and step == 70:
        for _ in range(6):
            block = torch.empty(500 << 20, dtype=torch.uint8, device="cuda")
            del block
            kept.append(torch.empty(260 << 20, dtype=torch.uint8, device="cuda"))
        torch.empty(1100 << 20, dtype=torch.uint8, device="cuda")
print("survived")
