"""A small training whose step does what only a GPU, or its compiler, makes special.

    python steps_on_a_gpu.py KIND [--batch-size 32]

It prints the graphs that were compiled, and its last loss.
"""

import argparse

import torch
from torch._dynamo.utils import counters
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES, SAMPLES = 256, 8, 8197  # the last batch is short
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def loss_of(model, inputs, labels):
    return cross_entropy(model(inputs), labels)


def stepping(forward, optimizer):
    def step(inputs, labels):
        loss = forward(inputs, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def reentrant(model, optimizer):
    """Autograd's own thread calls backward() again."""

    def forward(inputs, labels):
        return cross_entropy(checkpoint(model[1:], model[0](inputs), use_reentrant=True), labels)

    return stepping(forward, optimizer)


def compiled(model, optimizer, **options):
    """The backward graph is compiled on autograd's own thread."""
    return stepping(torch.compile(lambda *batch: loss_of(model, *batch), **options), optimizer)


def graph_owns_loss(model, optimizer):
    """The next step takes the loss back."""
    return compiled(model, optimizer, mode="reduce-overhead")


def compiled_step(model, optimizer):
    """The graph breaks at backward()."""
    return torch.compile(stepping(lambda *batch: loss_of(model, *batch), optimizer))


def side_stream(model, optimizer):
    """Nothing runs on the default stream."""
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    return stepping(lambda *batch: loss_of(model, *batch), optimizer)


def replayed(model, optimizer):
    """Python calls backward() only to capture the step."""
    step = stepping(lambda *batch: loss_of(model, *batch), optimizer)
    graph, static = torch.cuda.CUDAGraph(), []

    def capture(inputs, labels):
        static.extend([inputs.clone(), labels.clone()])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step(*static)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            static.append(step(*static))

    def replay(inputs, labels):
        if not static:
            capture(inputs, labels)
        if inputs.shape == static[0].shape:
            static[0].copy_(inputs)
            static[1].copy_(labels)
            graph.replay()
        return static[2]

    return replay


def by_autograd_grad(model, optimizer):
    """Nothing calls backward()."""

    def step(inputs, labels):
        loss, weights = loss_of(model, inputs, labels), list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
        optimizer.step()
        return loss.detach()

    return step


def last_gpu(model, optimizer):
    """With several cards, that is not the current device."""
    card = torch.device("cuda", torch.cuda.device_count() - 1)
    model.to(card)
    return stepping(lambda *batch: loss_of(model, *(one.to(card) for one in batch)), optimizer)


KINDS = (
    *(reentrant, compiled, graph_owns_loss, compiled_step, side_stream, replayed),
    *(by_autograd_grad, last_gpu),
)


def main():
    kinds = {kind.__name__: kind for kind in KINDS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(SAMPLES, FEATURES), torch.randint(CLASSES, (SAMPLES,)))
    loader = DataLoader(data, args.batch_size, shuffle=True)
    layers = torch.nn.Linear(FEATURES, 4096), torch.nn.GELU(), torch.nn.Linear(4096, CLASSES)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    step = kinds[args.kind](model, torch.optim.SGD(model.parameters(), 0.01))
    for _ in range(args.epochs):
        for inputs, labels in loader:
            loss = step(inputs.to(DEVICE), labels.to(DEVICE))
    print(f"{counters['stats']['unique_graphs']} graphs, loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
