"""The criterion under torch.compile, DistributedDataParallel, Lightning and accelerate."""

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from tests.criterion.helpers import Model, assert_bitwise_equal, create_batch, create_criterion, run_steps
from tests.gloo import run_on_ranks

BATCHES = [create_batch(step) for step in range(8)]


def train_with_accumulation(batches):
    """The plain loop that a framework must reproduce, with two calls for each optimizer step."""
    model = Model()
    criterion = create_criterion()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(batches):
        (criterion(*model(*batch)) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model, criterion


def test_compiled_criterion_matches_eager_without_recompiling():
    criterion = create_criterion()
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    actual = run_steps(compiled, range(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        actual += run_steps(compiled, range(1, 8))
    eager = create_criterion()
    torch.testing.assert_close(actual, run_steps(eager, range(8)))
    torch.testing.assert_close(criterion.last_stats, eager.last_stats)
    assert criterion.step_count == 8


class ModelWithCriterion(Model):
    def __init__(self):
        super().__init__()
        self.criterion = create_criterion()

    def forward(self, *batch):
        return self.criterion(*super().forward(*batch))


def check_ddp_averages_per_rank_gradients():
    rank = distributed.get_rank()
    wrapped = nn.parallel.DistributedDataParallel(ModelWithCriterion())
    local = ModelWithCriterion()
    for step in range(6):
        batch = create_batch(2 * step + rank, target_count=0 if step + rank == 5 else 5 + rank)
        for model in (wrapped, local):
            model.zero_grad()
            model(*batch).backward()
        for actual, expected in zip(wrapped.parameters(), local.parameters(), strict=True):
            distributed.all_reduce(expected.grad)
            torch.testing.assert_close(actual.grad, expected.grad / 2)
    if rank == 0:  # A collective in either call would hang.
        wrapped.module(*BATCHES[0])
        wrapped.module.state_dict()


def test_ddp_with_unequal_batches(tmp_path):
    run_on_ranks(check_ddp_averages_per_rank_gradients, 2, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_lightning_accumulates_validates_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class LightningModel(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()
            self.criterion = create_criterion()

        def training_step(self, batch):
            return self.criterion(*self.model(*batch))

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = DataLoader(BATCHES[:4], batch_size=None)
    for epoch_count, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
        module = LightningModel()
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epoch_count, accumulate_grad_batches=2, barebones=True
        )
        trainer.fit(module, loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
    model, criterion = train_with_accumulation(BATCHES[:4] * 2)
    assert_bitwise_equal(module.model.state_dict(), model.state_dict())
    assert_bitwise_equal(module.criterion.state_dict(), criterion.state_dict())


def test_accelerate_accumulates_and_resumes(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    for batches in (BATCHES[:4], BATCHES[4:]):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, criterion, optimizer = accelerator.prepare(model, create_criterion(), optimizer)
        if batches[0] is not BATCHES[0]:
            accelerator.load_state(tmp_path)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(criterion(*model(*batch)))
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    expected_model, expected_criterion = train_with_accumulation(BATCHES)
    assert_bitwise_equal(model.state_dict(), expected_model.state_dict())
    assert_bitwise_equal(criterion.state_dict(), expected_criterion.state_dict())
