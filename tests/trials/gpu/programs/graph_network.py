"""Healthy: a graph network on graphs of many sizes, under Lightning with bf16."""

import lightning
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(64, 256), GCNConv(256, 1)

    def training_step(self, batch, index):
        hidden = self.second(self.first(batch.x, batch.edge_index).relu(), batch.edge_index)
        loss = global_mean_pool(hidden, batch.batch).square().mean()
        self.log("loss", loss, batch_size=16, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


sizes = [50 + index * 97 % 2000 for index in range(800)]
graphs = [Data(torch.randn(size, 64), torch.randint(size, (2, 8 * size))) for size in sizes]
trainer = lightning.Trainer(
    max_epochs=4,
    precision="bf16-mixed",
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Net(), DataLoader(graphs, 16, shuffle=True))
