"""A tokenizer as llama.cpp wants it: a list of tokens, and the name of a built-in way to use them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from lib.hf_settings import Settings, stop_ids
from lib.token_table import END_OF_TEXT, END_OF_TURN, byte_tokenizer, leading_ids
from lib.trainer_io import ToolError, note

Json = dict[str, Any]

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The steps that cut a text into words, and whether a word that is a token skips the merges.
SPLITS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA_3_WORDS, "bytes"), True): "llama-bpe",
    ((LLAMA_3_WORDS, "bytes"), False): "dbrx",
    ((LLAMA_3_WORDS.replace("{1,3}", ""), "bytes"), False): "qwen2",
}


def steps(part: Json | None) -> list[Json]:
    if part and part["type"] == "Sequence":
        children = part.get("pretokenizers", []) + part.get("normalizers", [])
        return [step for child in children for step in steps(child)]
    return [part] if part else []


def step_name(step: Json) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}}:
            return str(pattern)
    return str(step["type"])


def cannot_express(part: str, state: Json) -> ToolError:
    return ToolError(f"llama.cpp cannot express this tokenizer's {part}: {json.dumps(state[part])[:300]}")


def add_byte_level(writer: GGUFWriter, state: Json) -> None:
    if any(step["type"] != "NFC" for step in steps(state["normalizer"])):
        raise cannot_express("normalizer", state)
    split = (tuple(map(step_name, steps(state["pre_tokenizer"]))), state["model"]["ignore_merges"])
    if split not in SPLITS:
        raise cannot_express("pre_tokenizer", state)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(SPLITS[split])
    # It insists on a merge, and ▁ is no byte's letter.
    writer.add_token_merges([" ".join(pair) for pair in state["model"]["merges"]] or ["▁ ▁"])


def add_sentencepiece(writer: GGUFWriter, state: Json, tokens: list[str]) -> None:
    """We join the pair that is listed first, and llama.cpp the pair whose token has the best score."""
    adds_space = False
    for part in ("normalizer", "pre_tokenizer"):
        for step in steps(state[part]):
            match step:
                case {"type": "Prepend", "prepend": "▁"}:
                    adds_space = True
                case {"type": "Metaspace", "replacement": "▁", "split": False}:
                    adds_space |= step["prepend_scheme"] != "never"
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    pass
                case _:
                    raise cannot_express(part, state)
    merges = state["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(adds_space)
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])


def add_bpe(writer: GGUFWriter, tokenizer: Tokenizer, state: Json, count: int) -> None:
    if state["model"]["type"] != "BPE":
        raise ToolError(f"llama.cpp export needs a BPE tokenizer, and this one is {state['model']['type']}")
    added = {token["id"]: token["special"] for token in state["added_tokens"]}

    def kind(number: int, token: str) -> TokenType:
        if state["model"]["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        if number in added:
            return TokenType.CONTROL if added[number] else TokenType.USER_DEFINED
        return TokenType.NORMAL if token in state["model"]["vocab"] else TokenType.UNUSED

    tokens = [tokenizer.id_to_token(number) or f"[unused {number}]" for number in range(count)]
    if state["model"]["byte_fallback"]:
        add_sentencepiece(writer, state, tokens)
    else:
        add_byte_level(writer, state)
    writer.add_token_list(tokens)
    writer.add_token_types([kind(number, token) for number, token in enumerate(tokens)])


def add_special_tokens(writer: GGUFWriter, tokenizer: Tokenizer, settings: Settings) -> None:
    """For an id that the file leaves out, llama.cpp would assume some ordinary token."""
    if not (stops := stop_ids(settings, tokenizer)):
        raise ToolError("llama.cpp cannot express a tokenizer that has no end-of-text token")
    if len(leading := leading_ids(tokenizer)) > 1:
        raise ToolError("llama.cpp cannot express a tokenizer that puts several tokens ahead of a text")
    writer.add_add_bos_token(bool(leading))
    # A chat template may write a BOS that the tokenizer does not add.
    named = tokenizer.token_to_id(settings["tokenizer_config"].get("bos_token", ""))
    choices = (*leading, named, settings["config"].get("bos_token_id"), *stops)
    writer.add_bos_token_id(next(n for n in choices if n is not None and n >= 0 and tokenizer.id_to_token(n)))
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, stop in zip(adders, stops, strict=False):
        add(stop)
    if template := settings["tokenizer_config"].get("chat_template"):
        writer.add_chat_template(template)


def other_ids(tokenizer: Tokenizer, state: Json) -> Iterator[str]:
    """Each way in which llama.cpp encodes a text otherwise. A GGUF file has no setting for these."""
    parts = {step["type"]: step for step in steps(state["normalizer"]) + steps(state["pre_tokenizer"])}
    effects = {
        "lstrip": "keep the white space before",
        "rstrip": "keep the white space after",
        "single_word": "look even inside words for",
    }
    if parts.keys() & {"Prepend", "Replace"}:
        effects["normalized"] = "treat the spaces differently around"
    for flag, effect in effects.items():
        if flagged := [token["content"] for token in state["added_tokens"] if token[flag]]:
            yield f"{effect} {flagged[0]!r}" + (f" and {len(flagged) - 1} more" if flagged[1:] else "")
    if "NFC" in parts:
        yield "not join a letter and its accent into one character (NFC)"
    if (scheme := parts.get("Metaspace", {}).get("prepend_scheme", "never")) != "never":
        also = ", and after every special token" if scheme == "first" else ""
        yield f"put a space even before a text that starts with one{also}"
    if (encoding := tokenizer.encode("a")).special_tokens_mask[-1:] == [1]:
        yield f"not put {encoding.tokens[-1]!r} after a text"
    if state["model"]["byte_fallback"]:
        vocab, merges = state["model"]["vocab"], set(map(tuple, state["model"]["merges"]))
        pairs = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
        if pair := next((p for p in pairs if p[0] in vocab and p[1] in vocab and p not in merges), None):
            yield f"join any two tokens that spell a third, such as {pair[0]!r} and {pair[1]!r}"


def other_stops(tokenizer: Tokenizer, stops: list[int], room: int) -> Iterator[str]:
    """The file has room for few stop ids, and llama.cpp also stops at tokens that it knows by name."""
    by_name = [name for name in END_OF_TEXT + END_OF_TURN if tokenizer.token_to_id(name) is not None]
    ours = [tokenizer.id_to_token(token) for token in stops]
    yield from (f"not stop at {name!r}" for name in ours[room:] if name not in by_name)
    yield from (f"also stop at {name!r}" for name in by_name if name not in ours)


def add_vocabulary(
    writer: GGUFWriter, tokenizer: Tokenizer | None, settings: Settings, vocab_size: int
) -> int:
    """Returns the number of tokens."""
    if not tokenizer:
        writer.add_tokenizer_model("none")
        return vocab_size
    state = json.loads(tokenizer.to_str())
    count = min(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    is_bytes = tokenizer.to_str() == byte_tokenizer().to_str()
    stops = other_stops(tokenizer, stop_ids(settings, tokenizer), room=0 if is_bytes else 3)
    if is_bytes:
        # RWKV's kind takes the longest token that matches. No other does without both merges and an EOS.
        writer.add_tokenizer_model("rwkv")
        writer.add_token_list([f"\\x{byte:02x}" for byte in range(count)])
    else:
        add_bpe(writer, tokenizer, state, count)
        add_special_tokens(writer, tokenizer, settings)
    for difference in (*other_ids(tokenizer, state), *stops):
        note(f"note: unlike train_moe, llama.cpp will {difference}")
    return count
