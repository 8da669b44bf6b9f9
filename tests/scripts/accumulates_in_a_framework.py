"""Batches of 2, and 4 of them in an optimizer step: accumulates_in_a_framework.py HOW [FLAG...]"""

import sys
import time

import torch
from torch.utils.data import DataLoader

HOW = sys.argv.pop(1)
ROWS = [{"input_ids": torch.arange(8.0), "labels": 1.0}] * 256


class Net(torch.nn.Linear):
    def forward(self, input_ids, labels):
        time.sleep(0.01)
        return {"loss": (super().forward(input_ids).flatten() - labels).square().mean()}


def with_trainer():
    from transformers import HfArgumentParser, Trainer, TrainingArguments

    own = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "use_cpu": True}
    own |= {"output_dir": "runs", "learning_rate": 1e-6}
    if HOW == "trainer_in_code":
        arguments = TrainingArguments(**own)
    else:
        parser = HfArgumentParser(TrainingArguments)
        parser.set_defaults(**own)
        (arguments,) = parser.parse_args_into_dataclasses()
    Trainer(Net(8, 1), arguments, train_dataset=ROWS).train()


def with_lightning():
    from lightning import LightningDataModule, LightningModule
    from lightning.pytorch.cli import LightningCLI

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(8, 1)

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-6)

    class Data(LightningDataModule):
        def __init__(self, batch_size: int = 2):
            super().__init__()
            self.batch_size = batch_size

        def train_dataloader(self):
            return DataLoader(ROWS, self.batch_size, shuffle=True)

    own = {"accelerator": "cpu", "max_epochs": 3, "accumulate_grad_batches": 4}
    cli = LightningCLI(Module, Data, None, trainer_defaults=own, run=False)
    cli.trainer.fit(cli.model, cli.datamodule)


if __name__ == "__main__":
    with_lightning() if HOW == "lightning" else with_trainer()
