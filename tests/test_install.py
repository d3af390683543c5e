"""The package as users install it, run from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.hub

USE = """
import sys, torch, batchspec, specdec_kernels, transformers
assert all(module.__file__.startswith(sys.argv[1]) for module in (batchspec, specdec_kernels))
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    initializer_range=0.3, eos_token_id=None,
)
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(config).eval()
results = batchspec.Decoder(model, "ngram").generate([[5, 6, 7], [8]], max_new_tokens=12)
assert results[1].token_ids == model.generate(torch.tensor([[8]]), max_new_tokens=12)[0, 1:].tolist()
print(specdec_kernels.available_backends())
"""
# An editable install of the checkout would supply whatever the package under test lacks.
ISOLATE = "import sys; sys.meta_path = [f for f in sys.meta_path if '__editable__' not in repr(f)]\n"


def run(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"BATCHSPEC_CUDA": "0", "PYTHONPATH": ""} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def install_and_use(source, folder, **environment):
    site = folder / "site"
    run(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        source,
        cwd=folder,
        **environment,
    )
    assert (site / "bin/batchspec").exists()
    return run("-c", ISOLATE + USE, site, cwd=folder, PYTHONPATH=str(site))


def test_a_wheel_built_from_the_sdist_has_the_native_kernels(tmp_path):
    # Optimising takes most of a build, and all other tests run on a build that has it.
    (toolchain := tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    run("-m", "build", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path, CMAKE_TOOLCHAIN_FILE=str(toolchain))
    done = install_and_use(next((tmp_path / "dist").glob("*.whl")), tmp_path)
    assert "'cpu'" in done.stdout
    assert "slow PyTorch path" not in done.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_without_a_compiler_and_says_so_once(tmp_path):
    done = install_and_use(f"git+{ROOT.as_uri()}", tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert "'cpu'" not in done.stdout
    assert done.stderr.count("RuntimeWarning: specdec_kernels: cpu tensors take the slow PyTorch path") == 1
