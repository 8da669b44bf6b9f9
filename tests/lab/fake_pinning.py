"""Makes torch start its real pinning thread without an accelerator. The pinning is a copy."""

import torch


def pretend():
    accelerator = torch.accelerator
    accelerator.is_available = lambda: True
    accelerator.current_accelerator = lambda *_, **__: torch.device("cpu")
    accelerator.current_device_index = accelerator.set_device_index = lambda *_: 0
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
