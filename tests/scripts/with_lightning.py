"""Lightning, with its default logger and checkpoints."""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader
from workloads import Light, fast_device


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = fast_device()

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Data(lightning.LightningDataModule):
    def __init__(
        self, batch_size: int = 32, num_workers: int = 0, persistent_workers: bool = False
    ):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.training = Light(512)

    def train_dataloader(self):
        return DataLoader(self.training, shuffle=True, **self.hparams)

    def val_dataloader(self):
        return DataLoader(Light(64), batch_size=32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=parser.parse_args().devices, max_epochs=1
    )
    trainer.fit(Module(), Data())
