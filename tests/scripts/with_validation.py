"""Lightning or the Hugging Face Trainer, on long epochs, with validation and checkpoints.

python with_validation.py lightning|trainer epochs|steps [bad-metric|uploads|brief]
"""

import os
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

FRAMEWORK, INTERVAL, *HABITS = sys.argv[1:]
IS_BRIEF = "brief" in HABITS


def metric():
    return {"accuracy": 1.0}["acuracy" if "bad-metric" in HABITS else "accuracy"]


def show_loaders():
    """Print the settings that each iterator is really made with."""
    own = DataLoader._get_iterator

    def get_iterator(loader):
        role = "training" if len(loader.dataset) > 1000 else "validation"
        size = len(next(iter(loader.batch_sampler)))
        line = f"\niterated {role} {size} {loader.num_workers} {loader.prefetch_factor}\n"
        os.write(1, line.encode())
        return own(loader)

    DataLoader._get_iterator = get_iterator


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(8, 2)

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx):
            self.log("loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                metric()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def loader(length, **options):
        rows = TensorDataset(torch.randn(length, 8), torch.arange(length) % 2)
        return DataLoader(rows, 16, num_workers=2, **options)

    every = {"val_check_interval": 500} if INTERVAL == "steps" else {}
    saving = ModelCheckpoint("runs", monitor="loss", save_last=True)
    every |= {"max_epochs": 2 if IS_BRIEF else 20, "devices": int(os.environ.get("WORLD_SIZE", 1))}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saving], **every)
    trainer.fit(Module(), loader(1200 if IS_BRIEF else 16_000, shuffle=True), loader(800))


def with_trainer():
    import transformers
    from with_hugging_face import pad, tiny_config

    def sentences(length):
        tokens = torch.arange(1, 9)  # one for all: a fork server takes at most 256 tensors
        return [{"input_ids": tokens, "labels": n % 2} for n in range(length)]

    strategy = "steps" if INTERVAL == "steps" else "epoch"
    arguments = transformers.TrainingArguments(
        "runs",
        num_train_epochs=2 if IS_BRIEF else 3,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=16,
        gradient_accumulation_steps=2,
        dataloader_num_workers=2,
        eval_strategy=strategy,
        save_strategy=strategy,
        save_total_limit=1,
        warmup_steps=10,
        use_cpu=True,
        push_to_hub="uploads" in HABITS,
        **({"max_steps": 100_000, "eval_steps": 500} if INTERVAL == "steps" else {}),
    )
    model = transformers.BertForSequenceClassification(tiny_config())
    data = (sentences(64 if "uploads" in HABITS else 1200 if IS_BRIEF else 8000), sentences(400))
    transformers.Trainer.init_hf_repo = lambda *_: sys.exit("created a repository")
    trainer = transformers.Trainer(
        model, arguments, pad, *data, compute_metrics=lambda _: {"accuracy": metric()}
    )
    if "uploads" in HABITS:  # once more, after the constructor
        arguments.push_to_hub = True
        trainer._push_from_checkpoint = lambda folder: sys.exit("uploaded")
    trainer.train()


if __name__ == "__main__":
    if IS_BRIEF:
        show_loaders()
    with_lightning() if FRAMEWORK == "lightning" else with_trainer()
