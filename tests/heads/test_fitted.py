"""A head that has learnt its target is accepted as often in a batch as alone, with nothing scripted."""

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from batchspec import Decoder
from tests.decoding.models import oracle, prompts, target, tokens
from tests.heads.oracles import SIZES, states

PROMPTS, NEW, BLOCK, MASK = prompts((2, 8, 5)), 14, 7, 1


@pytest.fixture(scope="module")
def fitted():
    """transformers' own DFlash network, fitted to the target's answers to `PROMPTS`."""
    model, layer_ids = target(), [0, 1]
    answers = oracle(model, PROMPTS, max_new_tokens=NEW + BLOCK)
    config = transformers.MuseGlimmerAssistantConfig(
        **SIZES | {"intermediate_size": 128, "num_key_value_heads": 4},
        num_hidden_layers=1,
        layer_types=["full_attention"],
        block_size=BLOCK,
        mask_token_id=MASK,
        target_layer_ids=layer_ids,
        initializer_range=0.1,
    )
    # A block at each place of an answer, all in one sequence. Each sees itself and the context before it.
    length, parts = max(map(len, PROMPTS)) + NEW, []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        row = torch.tensor(prompt + answer)
        places = len(prompt) + torch.arange(NEW)[:, None] + torch.arange(BLOCK)
        starts, blocks = places[:, :1].expand_as(places).flatten(), row[places]
        mask = torch.cat([torch.arange(length) < starts[:, None], starts == starts[:, None]], dim=1)
        with torch.no_grad():
            context = states(model, (prompt + answer)[: length + 1], [i + 1 for i in layer_ids])[0]
            noise = model.get_input_embeddings()(blocks.masked_fill(torch.arange(BLOCK) > 0, MASK).flatten())
        parts.append(
            (noise, context, mask[None], torch.cat([torch.arange(length), places.flatten()]), blocks)
        )
    noise, context, mask, positions, blocks = map(torch.stack, zip(*parts, strict=True))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        head = transformers.MuseGlimmerAssistantModel(config)
    optimizer = torch.optim.Adam(head.parameters(), lr=0.02)
    for _ in range(30):
        output = head(noise, context, {"full_attention": mask}, positions).last_hidden_state
        logits = (output @ model.lm_head.weight.detach().T).unflatten(1, (NEW, BLOCK))
        optimizer.zero_grad()
        cross_entropy(logits[:, :, 1:].flatten(0, 2), blocks[:, :, 1:].flatten()).backward()
        optimizer.step()
    return head.eval(), [answer[:NEW] for answer in answers]


def test_batching_does_not_lower_acceptance(fitted):
    head, answers = fitted
    counts = []
    for options in ({"batch_size": 1}, {"batch_size": 2}, {"batch_size": 3, "layout": "aligned"}):
        decoder = Decoder(target(), head, num_draft_tokens=BLOCK - 1, **options)
        assert tokens(decoder.generate(PROMPTS, max_new_tokens=NEW)) == answers
        stats = decoder.stats
        counts.append((stats.num_drafts, stats.num_accepted_draft_tokens, stats.num_draft_tokens))
    assert counts[0] == counts[1] == counts[2]
    drafts, accepted, proposed = counts[0]
    assert 2 * drafts < accepted < proposed
