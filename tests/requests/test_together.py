"""Grammars, log-probabilities and callbacks, with graphs and with recurrent state."""

from collections import Counter

import pytest
import torch

from tests.decoding.models import draft, target, tokens
from tests.decoding.support import every_layout, left_padded, make
from tests.host_work import counting_replays
from tests.requests.test_grammars import LONG, PROMPTS, ROWS, SIZE, WORDS

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
SETTINGS = LONG | {"max_new_tokens": 10, "top_logprobs": 2, "prompt_logprobs": True, "seed": 0}
SETTINGS |= {"do_sample": True, "top_k": 9, "top_p": 0.9}


def assert_as_plain(decoder):
    model = decoder.target
    plain = make(model, None, WORDS, num_draft_tokens=0, batch_size=5, cuda_graphs=False)
    found, wanted = (each.generate(ROWS, **SETTINGS) for each in (decoder, plain))
    assert tokens(found) == tokens(wanted)
    for prompt, ours, theirs in zip(PROMPTS, found, wanted, strict=True):
        assert ours.top_logprobs == [pytest.approx(top, abs=1e-3) for top in theirs.top_logprobs]
        logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert ours.prompt_logprobs == pytest.approx([None, *logprobs.tolist()], abs=1e-3)

    settings = left_padded(PROMPTS[:3]) | {
        "max_new_tokens": 5,
        "logits_processor": [lambda _, s: s.roll(1, 0)],
    }
    assert torch.equal(model.generate(**settings, custom_generate=decoder), model.generate(**settings))


@every_layout
def test_with_graphs(layout):
    with counting_replays(counts := Counter(), "cpu"):
        assert_as_plain(make(target(**SIZE), draft(**SIZE), WORDS, layout=layout, cuda_graphs=True))
    assert counts["replays"]


def test_with_recurrent_state():
    assert_as_plain(make(target("lfm2", **SIZE), draft("lfm2", **SIZE), WORDS))
