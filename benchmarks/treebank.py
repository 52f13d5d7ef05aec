"""Sentences with part-of-speech tags, from a CoNLL-U file."""

import gzip

from benchmarks.common import data_file

TAGS = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X".split()  # noqa: SIM905


def sentences(part: str) -> list[tuple[list[str], list[int]]]:
    with gzip.open(
        data_file(f"ud_english_partut/en_partut-ud-{part}.conllu.gz"), "rt", encoding="utf-8"
    ) as file:
        blocks = file.read().strip().split("\n\n")
    tables = ([line.split("\t") for line in block.split("\n")] for block in blocks)
    # Comments, and ranges such as "3-4", are not words.
    words = ([cells for cells in table if cells[0].isdigit()] for table in tables)
    return [([c[1] for c in rows], [TAGS.index(c[3]) for c in rows]) for rows in words]
