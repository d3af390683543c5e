import copy
import runpy
from pathlib import Path

from tests.decoding.support import make
from tests.requests import thinker

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/agent_loop.py"))


def test_each_conversation_calls_its_tool_and_goes_on_with_the_result():
    words = copy.deepcopy(thinker.tokenizer())
    words.chat_template, words.response_template = EXAMPLE["CHAT_TEMPLATE"], EXAMPLE["RESPONSE_TEMPLATE"]
    model = thinker.models.target(vocab_size=len(words), max_position_embeddings=1024)
    short = {(words.convert_tokens_to_ids(token),): 50.0 for token in ('"', words.eos_token)}
    decoder, tools = make(model, "ngram", words), [EXAMPLE["count_stock"]]
    chats = EXAMPLE["converse"](decoder, ["a", "b"], tools, max_new_tokens=90, sequence_bias=short)
    assert [chat[0]["content"] for chat in chats] == ["a", "b"]
    for chat in chats:
        assert [message["role"] for message in chat] == ["user", "assistant", "tool", "assistant"]
        assert chat[2]["content"] == tools[0](**chat[1]["tool_calls"][0]["function"]["arguments"])
