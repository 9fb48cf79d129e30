"""Text for the examples: the user's file, or else the source code of Python's standard library."""

import collections
import sysconfig
from pathlib import Path

import regex
import torch
from tables import TableError, read_text

UNKNOWN = "<unknown>"
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3"}

# Scripts that put no spaces between words get a token per character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\W{_UNSPACED}]+")
WORD_OR_MARK = regex.compile(rf"{WORD.pattern}|\S")


def read_documents(path: Path | None, encoding: str = "utf-8") -> list[str]:
    """The text of a file as one document, or a document per file of the standard library."""
    if path is None:
        root = Path(sysconfig.get_path("stdlib"))
        files = sorted(
            file for file in root.rglob("*.py") if not LEFT_OUT & set(file.relative_to(root).parts)
        )
        return [file.read_text(encoding="utf-8", errors="replace") for file in files]
    try:
        return [read_text(path, encoding)]
    except TableError as error:
        raise SystemExit(f"error: {error}") from error


def encode(tokens: list[str], min_count: int) -> tuple[torch.Tensor, list[str]]:
    """Ids and the vocabulary, which is in order of frequency. Rarer tokens become UNKNOWN."""
    counts = collections.Counter(tokens)
    rare = sum(count for count in counts.values() if count < min_count)
    kept = collections.Counter({token: count for token, count in counts.items() if count >= min_count})
    vocabulary = [token for token, _ in (kept + collections.Counter({UNKNOWN: rare})).most_common()]
    index = {token: number for number, token in enumerate(vocabulary)}
    unknown = index.get(UNKNOWN)
    return torch.tensor([index.get(token, unknown) for token in tokens], dtype=torch.int64), vocabulary
