"""SelectiveSGD against torch.optim.SGD, inside real Lightning and accelerate."""

import pytest
import torch
from torch.utils.data import DataLoader

from pda_fast import SelectiveSGD
from tests.oracle import BackendUnderTest, assert_close, create_oracle

CPU = BackendUnderTest("cpu", "cpu")
SETTINGS = {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.05}


def assert_matches_sgd(train):
    """`train(module, make_optimizer, batches)`. In each step, all classes but one are idle."""
    module = CPU.create_module(num_classes=3, dropout=0)
    oracle = create_oracle(module)
    start = module.weights[0].clone()
    batches = [(*CPU.create_inputs(module, seed=step), torch.eye(3)[step // 2 % 3]) for step in range(8)]
    train(module, lambda: SelectiveSGD(module, **SETTINGS), batches)
    train(oracle, lambda: torch.optim.SGD(oracle.parameters(), **SETTINGS), batches)
    assert not torch.allclose(module.weights[0], start)
    assert_close(module.parameters(), oracle.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning_clips_accumulates_and_resumes(algorithm, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, adversary, make_optimizer):
            super().__init__()
            self.adversary, self.configure_optimizers = adversary, make_optimizer

        def training_step(self, batch):
            return self.adversary(*batch)

    def train(module, make_optimizer, batches):
        for epochs, resumed in ((1, None), (2, tmp_path / "saved.ckpt")):
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                gradient_clip_val=0.01,
                gradient_clip_algorithm=algorithm,
                accumulate_grad_batches=2,
                barebones=True,
            )
            trainer.fit(
                Model(module, make_optimizer), DataLoader(batches, batch_size=None), ckpt_path=resumed
            )
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    assert_matches_sgd(train)


@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_accelerate_clips_accumulates_and_resumes(clip, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(module, make_optimizer, batches):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        module, optimizer = accelerator.prepare(module, make_optimizer())
        for step, batch in enumerate(batches):
            with accelerator.accumulate(module):
                accelerator.backward(module(*batch))
                if accelerator.sync_gradients:
                    getattr(accelerator, clip)(module.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(tmp_path)
            elif step == 3:
                accelerator.load_state(tmp_path)

    assert_matches_sgd(train)
