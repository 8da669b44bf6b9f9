"""The Hugging Face Trainer, which deletes the old checkpoint whenever it saves one."""

import time

import torch
import transformers


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.002)
        return {"input_ids": torch.randint(1, 100, (4 + index % 20,)), "labels": index % 2}


def pad(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([one["input_ids"] for one in samples], True)
    return {"input_ids": tokens, "labels": torch.tensor([one["labels"] for one in samples])}


def tiny_config():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 100}
    return transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)


if __name__ == "__main__":
    arguments = transformers.TrainingArguments(
        "runs",
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        save_steps=5,
        save_total_limit=1,
        use_cpu=True,
    )
    model = transformers.BertForSequenceClassification(tiny_config())
    transformers.Trainer(model, arguments, pad, Sentences()).train()
