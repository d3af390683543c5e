"""The native forward through layers of quantised weights, on each path, against the reference."""

import itertools
import random

import pytest
import torch

from specdec_kernels import RaggedBatch
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.quantized import quantized_linear
from specdec_kernels.ops.stack import Stack
from specdec_kernels.quantized_weights import Layer, Norm
from tests.kernels.cpu_paths import threads
from tests.kernels.quantized_cases import FORMATS, errors, path, random_weight, seed

__all__ = ["path", "seed"]  # fixtures

WIDTH, INNER, VOCAB = 52, 70, 45


def random_norm(size):
    return Norm(torch.rand(size) + 0.5, 0.1)


def random_parts():
    """Layers of two shapes, the second with merged weights and a window. No two formats are alike."""
    layers, formats = [], enumerate(random.Random(0).sample(FORMATS, len(FORMATS)))

    def weight(columns, depth):
        number, format = next(formats)
        return random_weight(columns, depth, format, extras=number % 3 == 2)[0]

    for query_heads, heads, dim, merged in ((6, 2, 20, False), (3, 3, 36, True)):
        attention, mlp = [query_heads * dim, heads * dim, heads * dim], [INNER, INNER]
        if merged:
            attention, mlp = [sum(attention)], [sum(mlp)]
        head_norms = [None, None] if merged else [random_norm(dim), random_norm(dim)]
        layers.append(
            Layer(
                *(random_norm(WIDTH), *head_norms, random_norm(WIDTH)),
                *([weight(n, WIDTH) for n in attention], weight(WIDTH, query_heads * dim)),
                *([weight(n, WIDTH) for n in mlp], weight(WIDTH, INNER)),
                *(query_heads, heads, dim, 5 * merged, 0.4),
            )
        )
    return layers, random_norm(WIDTH), weight(VOCAB, WIDTH)


def poisoned_pages(layers, dtype=torch.float32):
    return [torch.full((5, one.heads, 64, one.dim), torch.nan, dtype=dtype) for one in layers for _ in "kv"]


def random_inputs(tokens, dtype=torch.float32):
    angles = 6 * torch.rand(tokens, 9)
    return torch.randn(tokens, WIDTH).to(dtype), torch.stack([angles.cos(), angles.sin()], 1)


@pytest.fixture(scope="module")
def parts():
    torch.manual_seed(0)
    return random_parts()


@pytest.mark.parametrize(
    ("dtype", "page_dtype"), [*zip(DTYPES, DTYPES, strict=True), (torch.float32, torch.float16)], ids=str
)
def test_a_stack_matches_the_reference_over_several_forwards(path, parts, dtype, page_dtype):
    found = []
    stacks = [
        (Stack(*parts, backend), poisoned_pages(parts[0], page_dtype)) for backend in ("cpu", "reference")
    ]
    for cached, new, states in (
        ([0, 0, 0], [63, 3, 50], [1]),
        ([63, 3, 50], [2, 0, 1], [2, 0, 1, 2]),
        ([65, 2, 51], [1, 1, 1], []),
    ):
        batch = RaggedBatch.plan(cached, new, [[4, 0], [2], [1]])
        inputs, indices = random_inputs(sum(new), dtype), torch.randint(sum(new), (100,))
        outputs, expected = (stack(*inputs, pages, batch, indices, states) for stack, pages in stacks)
        assert [output.dtype for output in outputs] == [torch.float32] + [dtype] * len(states)
        found += itertools.starmap(errors, zip(outputs, expected, strict=True))
    # A last bit that differs can tip an input over to the next code.
    assert torch.cat(found).max() < 0.03
    assert found[0].min() < 1e-5
    for pages, expected in zip(stacks[0][1], stacks[1][1], strict=True):
        torch.testing.assert_close(pages, expected, atol=0.08, rtol=0.02, equal_nan=True)


def test_hidden_states_run_from_the_embeddings_to_the_heads_input(parts):
    embeddings, rotations = random_inputs(5)
    batch, pages = RaggedBatch.plan([0], [5], [[0]]), poisoned_pages(parts[0])
    logits, last, first = Stack(*parts)(embeddings, rotations, pages, batch, torch.arange(5), [2, 0])
    assert torch.equal(first, embeddings)
    assert torch.equal(quantized_linear(last, parts[2]), logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_token_depends_on_neither_its_batch_nor_its_chunks_nor_the_threads(path, parts, dtype):
    stack, generator = Stack(*parts), random.Random(0)
    embeddings, rotations = random_inputs(130, dtype)
    embeddings[3, 7] = torch.nan
    batch = RaggedBatch.plan([0, 0], [20, 110], [[0], [1, 2]])
    with threads(3):
        whole = stack(embeddings, rotations, poisoned_pages(parts[0], dtype), batch, torch.arange(130), [2])[
            0
        ]
    assert whole.isnan().all(1).tolist() == [3 <= token < 20 for token in range(130)]

    pages, cuts = (
        poisoned_pages(parts[0], dtype),
        [20, 21, *sorted(generator.sample(range(22, 130), 12)), 130],
    )
    for begin, end in itertools.pairwise(cuts):
        batch = RaggedBatch.plan([begin - 20], [end - begin], [[4, 3]])
        indices = torch.randint(end - begin, (3,))
        with threads(1):
            (logits,) = stack(embeddings[begin:end], rotations[begin:end], pages, batch, indices)
        assert torch.equal(logits, whole[begin + indices])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_bad_forward_is_refused_before_any_write(parts, backend):
    stack, pages = Stack(*parts, backend), poisoned_pages(parts[0])
    embeddings, rotations = random_inputs(3)
    good = {
        "embeddings": embeddings,
        "rotations": rotations,
        "pages": pages,
        "logits_indices": torch.tensor([2]),
    }
    good["batch"] = RaggedBatch.plan([0], [3], [[0]])
    for bad in [
        {"logits_indices": torch.tensor([3])},
        {"logits_indices": torch.tensor([-1])},
        {"logits_indices": torch.tensor([0], dtype=torch.int32)},
        {"embeddings": embeddings[:, 1:]},
        {"hidden_states": [3]},
        {"hidden_states": [-1]},
        {"pages": [*pages[:3], pages[3].half()]},
        {"rotations": rotations[1:]},
        {"rotations": torch.ones(3, 2, 11)},
        {"pages": pages[:3]},
        {"pages": [*pages[:3], pages[3][:4]]},
        {"batch": RaggedBatch.plan([0], [4], [[0]])},
        {"batch": RaggedBatch.plan([0], [3], [[5]])},
    ]:
        with pytest.raises(ValueError):
            stack(**good | bad)
    assert all(tensor.isnan().all() for tensor in pages)
    assert stack(**good)[0].isfinite().all()
    assert stack(**good | {"logits_indices": good["logits_indices"][:0]})[0].shape == (0, VOCAB)


def test_layers_that_do_not_fit_together_are_refused(parts):
    (layer, _), norm, head = parts
    for bad in [
        {"heads": 4},
        {"dim": 10, "query_norm": None, "key_norm": None},
        {"key_norm": norm},
        {"mlp_norm": Norm(norm.weight.half(), 0.1)},
        {"gate_up": layer.gate_up[:1]},
        {"output": layer.down},
    ]:
        with pytest.raises(ValueError):
            Stack([layer._replace(**bad)], norm, head)
