"""A framework's own loop, short of workers: python to_adapt_in_a_framework.py NAME [--instant].

It prints a digest of the indices that its model was fed.
"""

import hashlib
import sys
import time

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

NAME, BATCH, EPOCHS = sys.argv[1], 4, 3
READ_S, STEP_S = (0, 0) if "--instant" in sys.argv else (0.025, 0.02)
fed = hashlib.sha256()


class Rows(Dataset):
    transform = None

    def __len__(self):
        return 802

    def __getitem__(self, index):
        time.sleep(READ_S)
        if self.transform:
            return self.transform(Image.new("RGB", (16, 16))), index
        return {"inputs": torch.rand(4), "labels": index}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))

    def forward(self, inputs, labels):
        time.sleep(STEP_S)
        fed.update(labels.numpy().tobytes())
        return {"loss": self.layers(inputs.flatten(1)[:, :4].float()).square().mean()}


def with_timm():
    from timm.data import create_loader

    options = {"is_training": True, "num_workers": 1, "device": torch.device("cpu")}
    loader, model = create_loader(Rows(), (3, 8, 8), BATCH, **options), Model()
    for _ in range(EPOCHS):
        for inputs, labels in loader:
            model(inputs, labels)["loss"].backward()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", barebones=True)
    trainer.fit(Module(), DataLoader(Rows(), BATCH, shuffle=True, num_workers=1))


def with_trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        dataloader_num_workers=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(Model(), arguments, train_dataset=Rows()).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    {"timm": with_timm, "lightning": with_lightning, "trainer": with_trainer}[NAME]()
    print(fed.hexdigest())
