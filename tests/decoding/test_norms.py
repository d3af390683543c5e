import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.norms import fuse_norms


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "fused"),
    [(LlamaRMSNorm, True), (Qwen3RMSNorm, True), (Gemma2RMSNorm, False), (Olmo2RMSNorm, False)],
)
def test_only_norms_like_llamas_are_fused_and_they_keep_their_values(kind, fused, dtype, device):
    generator = torch.Generator().manual_seed(0)
    norm = kind(96, eps=1e-3)
    norm.weight.data = torch.randn(96, generator=generator)
    copy = clone(norm.to(device, dtype))
    fuse_norms(copy)
    assert ("forward" in vars(copy)) == fused
    assert "forward" not in vars(norm)
    # Squares of the largest overflow fp16, and the smallest are below epsilon.
    x = torch.randn(3, 5, 96, generator=generator) * torch.tensor([1e-2, 1, 1e3]).view(3, 1, 1)
    torch.testing.assert_close(copy(x.to(device, dtype)), norm(x.to(device, dtype)))
