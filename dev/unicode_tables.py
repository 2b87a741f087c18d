"""Prints moe/base/unicode_tables.h, by asking the tokenizers library about every character.

Python's own tables would not do: the library's pattern matcher, its digit test and its normalizer each follow
their own version of Unicode.

    build/env/bin/python dev/unicode_tables.py > moe/base/unicode_tables.h
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = "".join(map(chr, [*range(1, 0xD800), *range(0xE000, 0x110000)]))
LETTER, NUMBER, SPACE, NUMERAL = 1, 2, 4, 8  # as in moe/base/unicode.h
# CJK compatibility ideographs are half of all decompositions, and each stands for one other ideograph.
IDEOGRAPHS = {"ideographs": range(0xF900, 0xFADA), "more_ideographs": range(0x2F800, 0x2FA1E)}
# Latin, Greek, Cyrillic, symbols, kana and common ideographs, without the combining marks and the spaces.
LEGIBLE = range(0x300), range(0x370, 0x530), range(0x1E00, 0x2000), range(0x2010, 0xA000)
WIDTH = 106  # of a line, after its indent
NFC, NFD = normalizers.NFC().normalize_str, normalizers.NFD().normalize_str


def matching(pattern: str) -> str:
    return str(normalizers.Replace(Regex(f"[^{pattern}]+"), "").normalize_str(CHARACTERS))


def classes() -> dict[str, int]:
    found = dict.fromkeys(matching(r"\p{L}"), LETTER)
    found |= dict.fromkeys(matching(r"\p{N}"), NUMBER) | dict.fromkeys(matching(r"\s"), SPACE)
    for digits, _ in pre_tokenizers.Digits().pre_tokenize_str(CHARACTERS)[1::2]:
        found |= {c: found.get(c, 0) | NUMERAL for c in digits}
    return found


def decompositions() -> dict[str, str]:
    """In full, but for the Hangul syllables, which follow a formula."""
    pairs = zip(CHARACTERS, NFD("\0".join(CHARACTERS)).split("\0"), strict=True)
    return {c: parts for c, parts in pairs if parts != c and not "\uac00" <= c <= "\ud7a3"}


def mark_ranks(decomposed: dict[str, str]) -> dict[str, int]:
    """The order into which normalizing sorts the combining marks, from 1."""
    plain = [c for c in CHARACTERS if c not in decomposed and not "\uac00" <= c <= "\ud7a3"]
    # U+0345 sorts last and U+0334 first, so they change places unless what is between them is no mark.
    probes = NFD("\0".join(f"\u0345{c}\u0334" for c in plain)).split("\0")
    marks = NFD("".join(c for c, probe in zip(plain, probes, strict=True) if probe[0] != "\u0345"))
    ranks = {marks[0]: 1}
    for before, mark in pairwise(marks):
        ranks[mark] = ranks[before] + (NFD(mark + before) != mark + before)
    return ranks


def spell(character: str) -> str:
    """For a C string. It is escaped if it might not show, might be normalized, or runs from right to left."""
    code = ord(character)
    if NFC(character) == character and any(code in block for block in LEGIBLE):
        return character
    return f"\\u{code:04X}" if code < 0x10000 else f"\\U{code:08X}"


def pairs(decomposed: dict[str, str], composes: bool) -> Iterator[str]:
    """A character's two parts are its last, and the one that holds all the others. Some have only that."""
    whole = {parts: c for c, parts in decomposed.items()}
    by_last: dict[int, list[str]] = {}
    for c, parts in decomposed.items():
        if (NFC(c) == c) == composes and not any(ord(c) in block for block in IDEOGRAPHS.values()):
            rest, last = (parts[:-1], ord(parts[-1])) if parts[1:] else (parts, 0)
            first = NFC(rest) if len(NFC(rest)) == 1 else whole[rest]
            by_last.setdefault(last, []).append(spell(first) + spell(c))
    for last, spelt in sorted(by_last.items()):
        yield from (f'{{0x{last:X}, U"{line}"}},' for line in wrap(spelt, WIDTH - 16))


def runs(values: dict[str, int]) -> Iterator[str]:
    for value, run in groupby(CHARACTERS, values.get):
        if value:
            codes = [ord(c) for c in run]
            yield f"{{0x{codes[0]:X},{len(codes)},{value}}},"


def wrap(items: Iterable[str], width: int, gap: str = " ") -> list[str]:
    """Ideographs and kana are two columns wide."""
    lines: list[str] = []
    for item in items:
        if lines and sum(1 + (c >= "\u3000") for c in lines[-1] + gap + item) <= width:
            lines[-1] += gap + item
        else:
            lines.append(item)
    return lines


def print_array(declaration: str, items: Iterable[str], comment: str) -> None:
    body = "".join(f"    {line}\n" for line in wrap(items, WIDTH))
    print(f"\n// {comment}\nstatic const {declaration} = {{\n{body}}};")


def main() -> None:
    print("// Written by dev/unicode_tables.py. Do not edit.\n// clang-format off")
    print("#pragma once\n\n#include <stdint.h>")
    print("\ntypedef struct {\n    uint32_t last;\n    const uint32_t *text;\n} Pairs;")
    comment = "Each run of characters in one class: the first, how many there are, and the class."
    print_array("uint32_t class_runs[][3]", runs(classes()), comment)

    decomposed = decompositions()
    comment = "Likewise, a combining mark's place in the canonical order."
    print_array("uint32_t mark_runs[][3]", runs(mark_ranks(decomposed)), comment)

    for name, block in IDEOGRAPHS.items():
        comment = f"The ideograph that each CJK compatibility ideograph stands for, from U+{block[0]:X} on."
        lines = wrap((spell(NFD(chr(c))) for c in block), WIDTH - 3, gap="")
        print_array(f"uint32_t {name}[]", (f'U"{line}"' for line in lines), comment)

    comment = "A last part, such as a grave accent, then each first part and the character that the two make."
    print_array("Pairs compositions[]", pairs(decomposed, composes=True), comment)
    comment = "Likewise, the characters that NFC takes apart for good. With a last part of 0, there is none."
    print_array("Pairs exclusions[]", pairs(decomposed, composes=False), comment)


if __name__ == "__main__":
    main()
