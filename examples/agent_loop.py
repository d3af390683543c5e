"""Several conversations that call tools, on one engine: `python examples/agent_loop.py [MODEL]`."""

import sys

import batchspec

STOCK = {"kettle": 3, "lamp": 0, "chair": 12}
QUESTIONS = [f"How many of the product {product!r} are in stock?" for product in STOCK]

# SmolLM2 has learnt to call tools, but its tokenizer has neither of these. Qwen3, for one, needs neither.
CHAT_TEMPLATE = """<|im_start|>system
You have access to the following tools:
<tools>{{ tools | tojson }}</tools>
Call one as <tool_call>[{"name": ..., "arguments": ...}]</tool_call>, or answer in words.<|im_end|>
{% for message in messages %}<|im_start|>{{ message.role | replace("tool", "user") }}
{{ message.content }}{% for call in message.tool_calls %}
<tool_call>{{ [call.function] | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ "" }}"""
CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
CALLS = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {"tool_calls": CALLS | {"transform_each": True, "transform": CALL}, "content": {}},
}


def count_stock(product: str):
    """Tells how many of a product are in stock.

    Args:
        product: The product's name.
    """
    return f"There are {STOCK.get(product.lower(), 0)} of {product} in stock. Tell me that in a sentence."


def converse(decoder, questions, tools, max_turns=4, **settings):
    """Returns a whole chat for each question. None waits for another's turn to end."""
    functions = {tool.__name__: tool for tool in tools}
    chats = [[{"role": "user", "content": question}] for question in questions]
    with decoder.engine(tools=tools, **settings) as engine:
        running = {engine.add(chat, tool_choice="required"): (chat, 1) for chat in chats}
        while engine.num_unfinished:
            for update in filter(lambda update: update.result, engine.step()):
                chat, turns = running.pop(update.index)
                chat.append(message := update.result.message)
                for call in message.get("tool_calls", ()):
                    chat.append({"role": "tool", "content": run(functions, **call["function"])})
                if "tool_calls" in message and turns < max_turns:
                    running[engine.add(chat)] = chat, turns + 1
    return chats


def run(functions, name, arguments):
    try:
        return str(functions[name](**arguments))
    except Exception as error:  # only a forced call is sure to be valid, so the model is told
        return repr(error)


def main(name="HuggingFaceTB/SmolLM2-1.7B-Instruct"):
    decoder = batchspec.Decoder.from_pretrained(name, "ngram")
    if "SmolLM2" in name:
        decoder.tokenizer.chat_template, decoder.tokenizer.response_template = (
            CHAT_TEMPLATE,
            RESPONSE_TEMPLATE,
        )
    for chat in converse(decoder, QUESTIONS, [count_stock], max_new_tokens=512):
        for message in chat:
            print(f"{message['role']}: {message['content'] or message.get('tool_calls')}")
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
