"""Starting the processes of a training, by Lightning's DDP strategy."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from lightning import Fabric
from lightning.fabric.strategies import DDPStrategy
from omegaconf import DictConfig

from dpm_torch.cli.program import choose_device
from dpm_torch.errors import InputError, require_within
from dpm_torch.training.team import Team

_PATIENCE = timedelta(days=1)  # for a process that is busy. One that has died closes its connections, and is noticed.


@contextmanager
def launched(config: DictConfig) -> Iterator[tuple[Team, torch.device]]:
    """This process's place and device. Unless SLURM or torchrun has started the others, this one does."""
    devices, nodes, device = config.trainer.devices, config.trainer.num_nodes, choose_device(config.device)
    require_within("each of trainer.devices and trainer.num_nodes", [devices, nodes], 1, 4096)
    if devices * nodes == 1:
        yield Team(), device
        return
    with _restoring(), ExitStack() as stack:
        sys.argv[1:] = HydraConfig.get().overrides.task  # in a sweep, the others get this job alone
        # Gloo serves GPUs too: what passes between the processes is small, and comes from the host.
        strategy = DDPStrategy(process_group_backend="gloo", timeout=_PATIENCE)
        try:
            fabric = Fabric(accelerator=device.type, strategy=strategy, devices=devices, num_nodes=nodes)
            fabric.launch()
        except (RuntimeError, ValueError) as error:
            raise InputError(f"cannot start {devices} process(es) on each of {nodes} node(s): {error}") from error
        stack.callback(torch.distributed.destroy_process_group)
        if fabric.global_rank:
            stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        yield Team(fabric.global_rank, fabric.world_size), fabric.device


@contextmanager
def _restoring() -> Iterator[None]:
    """Lightning marks this process as launched, which would keep the next job of a sweep from starting its own."""
    environment, arguments, threads = dict(os.environ), list(sys.argv), torch.get_num_threads()
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        sys.argv[:] = arguments
        torch.set_num_threads(threads)
