"""Our CUDA kernels keep to a budget of registers, by the report of ptxas that the build keeps."""

import re

import gpus
import product
import pytest

pytestmark = gpus.needed

# Of a multiprocessor's 2,048 threads, the share that a kernel's 256-thread blocks must be able to
# fill. The first figure is for its general form, and the second for aligned bf16.
USUAL_OCCUPANCY = (1 / 2, 5 / 8)
OCCUPANCY = {
    "norm_forward": (1 / 4, 3 / 4),
    "norm_backward": (1 / 4, 3 / 8),
    "heads_forward": (1 / 4, 3 / 8),
    "heads_backward": (1 / 8, 1 / 4),
    "attention_weights_backward": (3 / 8, 1 / 2),
    "activate_routed_backward": (1 / 4, 5 / 8),
    "convolve": (3 / 8, 1 / 2),
    "convolve_backward": (3 / 8, 1 / 2),
    "gated_norm": (1 / 2, 1 / 2),
    "gated_norm_backward": (1 / 4, 1 / 4),
    # These keep their matmuls' sums in registers.
    "delta_preparation": (1 / 4,),
    "delta_scan": (1 / 4,),
    "delta_backward_scan": (1 / 4,),
    "delta_gradients": (1 / 8,),
    "mamba_states": (1 / 4,),
    "mamba_outputs": (1 / 4,),
    "mamba_state_gradients": (1 / 4,),
    "mamba_gradients": (1 / 8,),
    # Each thread has several heads' queries and sums, and two keys and values in flight.
    "attend_splits": (1 / 8, 1 / 4),
    "optimizer_update": (3 / 8,),
    "update_in_8_bits": (3 / 8,),
    "transpose_fp8": (3 / 8,),
}
ENTRY = re.compile(
    r"entry function '_ZN9zerotrain4cuda\d+(\w+?)_kernel(ILNS0_6FormatE1)?"
    r".*?(\d+) bytes spill stores.*?Used (\d+) registers",
    re.DOTALL,
)


def occupancy(registers):
    """A multiprocessor has 65,536 registers, and a thread gets them in eights."""
    blocks = 65536 // (256 * 8 * -(-registers // 8))
    return min(blocks * 256 / 2048, 1)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_keeps_to_its_budget(architecture):
    report = (product.BIN.parent / f"own_kernels.{architecture}").read_text()
    kernels = ENTRY.findall(report)
    assert len(kernels) == report.count("entry function")
    assert any(specialized for _, specialized, _, _ in kernels)
    for name, specialized, spilled, registers in kernels:
        least = OCCUPANCY.get(name, USUAL_OCCUPANCY)[bool(specialized)]
        assert occupancy(int(registers)) >= least, (name, specialized, registers)
        assert int(spilled) == 0, name
