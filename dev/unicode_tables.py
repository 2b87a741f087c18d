"""Prints moe/base/unicode_tables.h, by asking the tokenizers library about every character.

Python's own tables would not do: the library's pattern matcher, its digit test and its normalizer each follow
their own version of Unicode.

    build/env/bin/python dev/unicode_tables.py > moe/base/unicode_tables.h
"""

import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from tokenizers import Regex, normalizers, pre_tokenizers

CHARACTERS = "".join(map(chr, [*range(1, 0xD800), *range(0xE000, 0x110000)]))
LETTER, NUMBER, SPACE, NUMERAL = 1, 2, 4, 8  # as in moe/base/unicode.h
# CJK compatibility ideographs are half of all decompositions, and each stands for one other ideograph.
IDEOGRAPHS = {"ideographs": range(0xF900, 0xFADA), "more_ideographs": range(0x2F800, 0x2FA1E)}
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


def as_pairs(decomposed: dict[str, str]) -> list[tuple[int, int, int]]:
    """A character, the one that holds all of its parts but the last, and that last part."""
    whole = {parts: c for c, parts in decomposed.items()}

    def join(parts: str) -> int:
        return ord(NFC(parts) if len(NFC(parts)) == 1 else whole[parts])

    return [
        (ord(c), join(parts[:-1]), ord(parts[-1])) if parts[1:] else (ord(c), ord(parts), 0)
        for c, parts in decomposed.items()
        if not any(ord(c) in block for block in IDEOGRAPHS.values())
    ]


def runs(values: dict[str, int]) -> Iterator[str]:
    for value, run in groupby(CHARACTERS, values.get):
        if value:
            codes = [ord(c) for c in run]
            yield f"{{0x{codes[0]:X},{len(codes)},{value}}}"


def print_array(declaration: str, items: Iterable[str], comment: str) -> None:
    body = textwrap.fill(", ".join(items), 110, initial_indent="    ", subsequent_indent="    ")
    print(f"\n// {comment}\nstatic const {declaration} = {{\n{body}\n}};")


def main() -> None:
    print("// Written by dev/unicode_tables.py. Do not edit.\n// clang-format off")
    print("#pragma once\n\n#include <stdint.h>")
    comment = "Each run of characters in one class: the first, how many there are, and the class."
    print_array("uint32_t class_runs[][3]", runs(classes()), comment)

    decomposed = decompositions()
    comment = "Likewise, a combining mark's place in the canonical order."
    print_array("uint32_t mark_runs[][3]", runs(mark_ranks(decomposed)), comment)

    for name, block in IDEOGRAPHS.items():
        comment = f"The ideograph that each CJK compatibility ideograph stands for, from U+{block[0]:X} on."
        print_array(f"uint32_t {name}[]", (f"0x{ord(NFD(chr(c))):X}" for c in block), comment)

    pairs = as_pairs(decomposed)
    rows = (f"{{0x{c:X},0x{first:X},0x{last:X}}}" for c, first, last in pairs)
    comment = "Any other character and its two parts. The first may decompose again, and the second may be 0."
    print_array("uint32_t decompositions[][3]", rows, comment)

    composed = [i for i, (c, _, last) in enumerate(pairs) if last and NFC(chr(c)) == chr(c)]
    comment = "The rows of `decompositions` that NFC puts together again, in the order of their parts."
    print_array("uint16_t compositions[]", map(str, sorted(composed, key=lambda i: pairs[i][1:])), comment)


if __name__ == "__main__":
    main()
