"""A trainer hands its weights to a generator with Ray Direct Transport.

Nothing here names farcopy: Ray imports `nixl`, and gets it from farcopy-nixl.

    pip install . ./nixl-compat ray torch
    python examples/ray_weights.py

That starts Ray on this host. With RAY_ADDRESS set it joins a cluster, where the actors spread over
the nodes; each node needs the same packages.
"""

import time

import ray
import torch


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))


def answer(model: torch.nn.Module) -> list[float]:
    with torch.no_grad():
        return model(torch.ones(1024)).tolist()


class Trainer:
    def __init__(self) -> None:
        self.model = make_model()

    def train(self) -> list[float]:
        self.model(torch.randn(16, 1024)).square().mean().backward()
        with torch.no_grad():
            for weight in self.model.parameters():
                weight -= weight.grad
                weight.grad = None
        return answer(self.model)

    # The tensors stay where they are, and whoever is given the result reads them from here.
    @ray.method(tensor_transport="nixl")
    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self.model.state_dict())


class Generator:
    def __init__(self) -> None:
        self.model = make_model()

    def update(self, weights: dict[str, torch.Tensor]) -> list[float]:
        self.model.load_state_dict(weights)
        return answer(self.model)


def main() -> None:
    ray.init()
    actor = ray.remote(enable_tensor_transport=True, scheduling_strategy="SPREAD")
    trainer, generator = actor(Trainer).remote(), actor(Generator).remote()
    for step in range(1, 4):
        expected = ray.get(trainer.train.remote())
        began = time.monotonic()
        got = ray.get(generator.update.remote(trainer.weights.remote()))
        elapsed = time.monotonic() - began
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-6)
        print(f"step {step}: the weights match, {elapsed * 1e3:.0f} ms after they were asked for")
    ray.shutdown()


if __name__ == "__main__":
    main()
