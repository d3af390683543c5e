"""Gives the rows of a chat their parser, and a grammar that leaves room for reasoning."""

import functools

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from batchspec.requests.delimiters import reasoning_rules
from batchspec.requests.grammar import KINDS, Source
from batchspec.requests.prompts import Prompt
from batchspec.requests.responses import CALLS, Turn, decode, default_template, plain_message, with_field
from batchspec.requests.settings import Settings
from batchspec.requests.tool_choice import FREE, call_grammar
from batchspec.sampling.sequence import Parser


class Turns:
    """Works out what a request's answer is to be, from its response template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> None:
        self._tokenizer, self._config = tokenizer, config

    def plan(self, prompt: Prompt, settings: Settings) -> tuple[Parser | None, Source | None]:
        """What makes a message of the answer, and the grammar that it must obey."""
        turn, choice = self._turn(prompt, settings), settings.get("tool_choice")
        source = next(
            (Source(kind, settings[kind]) for kind in KINDS if settings.get(kind) is not None), None
        )
        if choice not in FREE:
            if not prompt.is_chat:
                raise ValueError("tool_choice is for chats, and this prompt is none")
            source = Source(
                "tool_choice", call_grammar(turn, settings.get("tools") or (), settings["tool_choice"])
            )
        if turn is None:
            return functools.partial(plain_message, prompt.begun) if prompt.is_chat else None, source
        if source:
            source = source._replace(lead=reasoning_rules(turn, prompt.opens_turn, choice in FREE))
        return functools.partial(turn.parse, settings.get("tools"), not prompt.opens_turn), source

    def _turn(self, prompt: Prompt, settings: Settings) -> Turn | None:
        if not prompt.is_chat or self._tokenizer is None:
            return None
        if (spec := settings.get("response_template")) is None:
            spec = default_template(self._tokenizer, self._config)
        if spec and settings.get("tool_choice") == "none":
            spec = with_field(spec, CALLS, None)
        if not spec or not spec["fields"]:
            return None
        return Turn(self._tokenizer, spec, decode(self._tokenizer, prompt.tokens))
