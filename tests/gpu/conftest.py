import gc

import pytest
import torch

from tests.support import Models

MEMORY = 12 * 2**30


@pytest.fixture(scope="session")
def models(models):
    """The stand-ins are built on the CPU, and need no simulation."""
    from tests.gpu.harness import without_simulation  # It counts the GPUs, so it must come after the plugin.

    class Unsimulated(Models):
        def make(self, *arguments, **options):
            with without_simulation():
                return super().make(*arguments, **options)

    return Unsimulated(models.folder)


@pytest.fixture(autouse=True)
def needs_cuda(request):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if request.node.get_closest_marker("simulated") and "simulated_machine" not in request.fixturenames:
        pytest.skip("needs the simulated device")


@pytest.fixture(autouse=True)
def bounded_gpu_memory():
    """Left alone, cuDNN may take a workspace as large as the card, and PyTorch keeps what it has taken."""
    devices = range(torch.cuda.device_count())
    for device in devices:
        share = MEMORY / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device)
    yield
    for device in devices:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    if devices:
        gc.collect()
        torch.cuda.empty_cache()
