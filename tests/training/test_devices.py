"""Which device each rank takes, with mocks of CUDA and `torch.distributed`."""

from unittest.mock import Mock

import pytest
import torch

from pda_fast import SelectiveAdversarialLoss
from pda_fast.exceptions import InputError
from pda_fast.methods.base import Setup
from pda_fast.methods.san import SAN
from pda_fast.models.network import Network
from pda_fast.utils import distributed
from pda_fast.utils.devices import choose_device, resolve_discriminator_dtype
from pda_fast.utils.precision import Precision


@pytest.fixture
def second_rank(monkeypatch):
    mock = Mock()
    mock.cuda.is_available.return_value, mock.cuda.device_count.return_value = True, 2
    for name in ("is_available", "device_count", "set_device"):
        monkeypatch.setattr(torch.cuda, name, getattr(mock.cuda, name))
    monkeypatch.setattr(distributed, "distributed", mock.distributed)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    return mock


def test_cpu_device_makes_no_cuda_call(second_rank):
    with distributed.init_distributed("cpu") as group:
        assert choose_device("cpu", group) == torch.device("cpu")
    assert not second_rank.cuda.mock_calls
    assert second_rank.distributed.init_process_group.call_args.args == ("gloo",)


@pytest.mark.parametrize("name", [None, "cuda", "cuda:0"])
def test_each_rank_uses_its_local_accelerator(second_rank, name):
    with distributed.init_distributed(name) as group:
        assert choose_device(name, group) == torch.device("cuda")  # the current one
    second_rank.cuda.set_device.assert_called_once_with(1)


def test_rank_waits_for_others_on_exit(second_rank):
    with distributed.init_distributed("cpu"):
        pass
    calls = [name for name, *_ in second_rank.distributed.mock_calls]
    assert calls[-2:] == ["all_reduce", "destroy_process_group"]


def test_more_ranks_than_accelerators_are_rejected(second_rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(InputError, match="--nproc-per-node"), distributed.init_distributed():
        pass


@pytest.mark.parametrize(
    ("device", "precision", "scales_loss", "expected"),
    [
        ("cuda", Precision.AUTO, False, torch.bfloat16),
        ("cuda", Precision.FLOAT32, True, torch.float32),
        ("cuda", Precision.FLOAT16, True, torch.float16),
        ("cuda", Precision.FLOAT16, False, torch.float32),
        ("cpu", Precision.BFLOAT16, True, torch.float32),
    ],
)
def test_discriminators_autocast_only_on_cuda(monkeypatch, device, precision, scales_loss, expected):
    def get_autocast_dtype(*_, **__):
        return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(SelectiveAdversarialLoss, "forward", get_autocast_dtype)
    dtype = resolve_discriminator_dtype(precision, torch.device(device), scales_loss)
    assert SAN(Setup(Network(4, 3), discriminator_dtype=dtype)).adversary(torch.ones(2, 256)) == expected
