"""Trains a model for each of several folds, with the collector off as large jobs have it."""

import gc

import torch
from ignite.engine import Events, create_supervised_trainer


def check(engine):
    assert engine.state.output >= 0


def fit(data):
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.functional.mse_loss)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, check)
    return trainer.run(data, max_epochs=1).output


gc.disable()
data = [(torch.randn(4, 512), torch.randn(4, 512)) for _ in range(5)]
scores = [fit(data) for _ in range(24)]
