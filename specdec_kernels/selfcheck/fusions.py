"""The fused steps against the reference, and a token's norms alone against the same in a batch."""

import torch
from torch import Tensor

from specdec_kernels.backends import load

# Terms may cancel, and leave their last bits as a large part of the result.
_SLACK = {"normed rotary": 2e-2, "lone normed rotary": 2e-2, "projection": 2e-3}


def check(backend: str, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 9, 3, 80), (2, 2, 3, 80), (2, 3, 64), (2, 3, 64), (2, 3, 1100), (1100,)
    inputs = [torch.randn(shape, generator=generator, dtype=torch.float16, device="cpu") for shape in shapes]

    def run(name: str, *tensors: Tensor) -> dict[str, Tensor]:
        kernels, (*rotated, x, weight) = load(name, "fusions"), tensors
        norm = weight[:80], weight[80:160], 1e-6, "rounded"
        last_token = [tensor[1:, ..., 2:, :] for tensor in rotated]
        matrices = [(x[0, i].view(-1, 20) / 8)[: 55 - 9 * i] for i in range(3)]
        biases = [weight[80 * i :][: len(matrix)] for i, matrix in enumerate(matrices)]
        products = kernels.qkv_linear(weight.view(-1, 20)[:5], matrices, biases)
        return {
            "rotary": torch.cat(kernels.rotary(*rotated), 2).cpu(),
            "normed rotary": torch.cat(kernels.norm_rotary(*rotated, *norm), 2).cpu(),
            "lone normed rotary": torch.cat(kernels.norm_rotary(*last_token, *norm), 2).cpu(),
            "norm": kernels.rms_norm(x, weight, 1e-6, "rounded").cpu(),
            "lone norm": kernels.rms_norm(x[1:, 2:], weight, 1e-6, "rounded").cpu(),
            "sum and norm": torch.cat(kernels.add_rms_norm(x[:1], x[1:], weight, 1e-6, "rounded")).cpu(),
            "gate": kernels.gated(x[0], x[1], "silu").cpu(),
            "projection": torch.cat(products, 1).cpu(),
        }

    ours, expected = run(backend, *(tensor.to(device) for tensor in inputs)), run("reference", *inputs)
    for name, out in ours.items():
        if not torch.allclose(out, expected[name], rtol=3e-3, atol=_SLACK.get(name, 1e-5)):
            raise RuntimeError(f"its {name} differs from the reference's")
    for name in ("norm", "normed rotary"):
        if not torch.equal(ours[f"lone {name}"], ours[name][1:, 2:]):
            raise RuntimeError(f"a token's {name} depends on the other tokens")
