import torch
from torch import nn

from pda_fast import SelectiveSGD
from tests.oracle import assert_close, compute_relative_error, create_oracle


class ReferencePair:
    """A module under SelectiveSGD and its float64 oracle under torch.optim.SGD, on the same batches."""

    def __init__(self, backend, module=None, max_grad_norm=None, **settings):
        settings = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.05} | settings
        self.backend = backend
        self.module = module or backend.create_module(num_classes=3)
        self.oracle = create_oracle(self.module)
        self.max_grad_norm = max_grad_norm
        self.step_count = 0
        self.optimizer = SelectiveSGD(self.module, **settings, max_grad_norm=max_grad_norm)
        self.sgd = torch.optim.SGD(self.oracle.parameters(), **settings)

    def compute_loss(self, module, batch_index=0, rows=8):
        """One class in three has weight, in rotation, so that the updates of the others are deferred."""
        seed = 10 * self.step_count + batch_index
        torch.manual_seed(seed)
        inputs = self.backend.create_inputs(module, rows + batch_index, seed=seed)
        classes = torch.arange(module.num_classes, device=self.backend.device)
        return module(*inputs, ((classes + self.step_count + batch_index) % 3 == 0).float())

    def step(self, backward=None, count=1, after_backward=lambda optimizer: None):
        for _ in range(count):
            for module, optimizer in ((self.module, self.optimizer), (self.oracle, self.sgd)):
                optimizer.zero_grad()
                backward(module) if backward else self.compute_loss(module).backward()
                after_backward(optimizer)
                if self.max_grad_norm and module is self.oracle:
                    norm = nn.utils.clip_grad_norm_(module.parameters(), self.max_grad_norm)
                    assert norm > self.max_grad_norm
                optimizer.step()
            self.step_count += 1
        return self

    def has_pending_updates(self):
        """Returns whether the stored weights lag behind the oracle's, which is what makes a step fast."""
        return compute_relative_error(self.module._lazy_state.stored[0], self.oracle.weights[0]) > 1e-5

    def assert_equal_state(self):
        assert_close(self.module.parameters(), self.oracle.parameters(), tolerance=2e-6)
        actual, expected = (
            [entry["momentum_buffer"] for _, entry in sorted(optimizer.state_dict()["state"].items())]
            for optimizer in (self.optimizer, self.sgd)
        )
        assert_close(actual, expected)
