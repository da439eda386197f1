"""Reports the loss and a validation error at each step, for a log written once an epoch."""

import tempfile

import old_imports  # noqa: F401
import pytorch_pfn_extras as ppe
import torch

model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with tempfile.TemporaryDirectory() as folder:
    log = ppe.training.extensions.LogReport()
    manager = ppe.training.ExtensionsManager(
        model, optimizer, 1, iters_per_epoch=1000, extensions=[log], out_dir=folder
    )
    for _ in range(150):
        with manager.run_iteration():
            optimizer.zero_grad()
            loss = model(torch.randn(64, 32)).square().mean()
            loss.backward()
            optimizer.step()
            ppe.reporting.report({"loss": loss, "error": model(torch.randn(64, 32)).abs().mean()})
