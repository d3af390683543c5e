"""A prompt may hold parts that the target reads as embeddings."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

from batchspec.requests.reader import Reader
from tests.decoding.models import prompts, target, tokens
from tests.decoding.support import every_layout, make
from tests.stand_in import graphs_on_cpu

LONG = {"max_position_embeddings": 1024}


@dataclass
class Noise:
    places: range
    key: int

    def embeddings(self):
        return torch.randn(len(self.places), 32, generator=torch.Generator().manual_seed(-self.key))


@torch.no_grad()
def stock(model, prompt, media):
    embeddings = model.get_input_embeddings()(torch.tensor([prompt]))
    embeddings[0, media.places] = media.embeddings()
    return model.generate(inputs_embeds=embeddings, max_new_tokens=5)[0].tolist()


@every_layout
@pytest.mark.parametrize("graphs", [False, True])
def test_rows_share_a_prefix_only_if_its_embeddings_are_the_same(layout, graphs, monkeypatch):
    """The longest crosses the end of a prefill chunk, and the shortest is its prompt's last token."""
    model, (long, short), read = target(**LONG), prompts([530, 4]), Reader.__call__
    rows = [long, long, long, short]
    media = [
        Noise(range(500, 520), -3),
        Noise(range(500, 520), -2),
        Noise(range(500, 520), -3),
        Noise(range(3, 4), -4),
    ]

    def with_media(self, index, request):
        (row,) = read(self, index, request)
        row.media = (media[index],)
        return [row]

    monkeypatch.setattr(Reader, "__call__", with_media)
    with graphs_on_cpu() if graphs else contextlib.nullcontext():
        decoder = make(model, "ngram", layout=layout, cuda_graphs=graphs, batch_size=4)
        found = tokens(decoder.generate(rows, max_new_tokens=5))
    assert found == [stock(model, *pair) for pair in zip(rows, media, strict=True)] and found[0] != found[1]
    assert decoder.stats.num_cached_prompt_tokens == 529 + 500 * (layout == "ragged")
