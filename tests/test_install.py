"""The package as users install it, run from outside the checkout."""

import importlib.util
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.hub

IMPORT = """
import sys, torch, batchspec, specdec_kernels
assert all(module.__file__.startswith(sys.argv[1]) for module in (batchspec, specdec_kernels))
assert specdec_kernels.realign([torch.ones(1, 1, 2, 1)], torch.ones(1, 2)).kv[0].shape == (1, 1, 2, 1)
print(specdec_kernels.available_backends())
"""
DECODE = """
import transformers
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    initializer_range=0.3, eos_token_id=None,
)
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(config).eval()
results = batchspec.Decoder(model, "ngram").generate([[5, 6, 7], [8]], max_new_tokens=12)
assert results[1].token_ids == model.generate(torch.tensor([[8]]), max_new_tokens=12)[0, 1:].tolist()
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


def install_and_use(source, folder, program, **environment):
    site = folder / "site"
    options = "--no-deps", "--no-cache-dir", "--no-compile", "--target", site
    run("-m", "pip", "install", *options, source, cwd=folder, **environment)
    assert (site / "bin/batchspec").exists()
    return run("-c", ISOLATE + program, site, cwd=folder, PYTHONPATH=str(site))


def test_a_wheel_built_from_the_sdist_has_the_native_kernels(tmp_path):
    """The checkout's own installation has compiled these sources, which takes minutes.

    So this build only preprocesses them, which finds every header, and takes that module for its own.
    """
    module = Path(importlib.util.find_spec("specdec_kernels._cpu").origin).as_posix()
    (toolchain := tmp_path / "quick.cmake").write_text(
        'set(CMAKE_CXX_FLAGS_RELEASE -E CACHE STRING "")\n'
        f'set(CMAKE_CXX_CREATE_SHARED_MODULE [[<CMAKE_COMMAND> -E copy "{module}" <TARGET>]])\n'
    )
    options = "--no-isolation", "--outdir", tmp_path / "dist"  # the next test builds in isolation
    run("-m", "build", *options, ROOT, cwd=tmp_path, CMAKE_TOOLCHAIN_FILE=str(toolchain))
    with tarfile.open(next((tmp_path / "dist").glob("*.tar.gz"))) as sdist:
        shipped = {name.partition("/")[2] for name in sdist.getnames()}
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("csrc/**/*.*")} <= shipped
    done = install_and_use(next((tmp_path / "dist").glob("*.whl")), tmp_path, IMPORT)
    for home, package in ((ROOT / "python", "batchspec"), (ROOT, "specdec_kernels")):
        sources = [path.relative_to(home) for path in home.glob(f"{package}/**/*.py")]
        assert sources and all((tmp_path / "site" / source).exists() for source in sources)
    assert "'cpu'" in done.stdout
    assert "slow PyTorch path" not in done.stderr


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_without_a_compiler_and_says_so_once(tmp_path):
    no_compiler = str(tmp_path / "no-compiler")
    done = install_and_use(f"git+{ROOT.as_uri()}", tmp_path, IMPORT + DECODE, CXX=no_compiler)
    assert "'cpu'" not in done.stdout
    assert done.stderr.count("RuntimeWarning: specdec_kernels: cpu tensors take the slow PyTorch path") == 1
