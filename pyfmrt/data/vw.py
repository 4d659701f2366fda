"""One line of Vowpal Wabbit's text, `label weight 'tag|namespace:scale feature:value ...`, to a dict."""

from typing import Any

from pyfmrt import limits
from pyfmrt.data.streams import NOT_TEXT, NOT_TEXT_REASON
from pyfmrt.errors import InputError, short_repr

LABEL, WEIGHT, TAG = "|label", "|weight", "_tag"  # no namespace has a bar in its name
_DEFAULT_NAMESPACE = "default"


def _valued(word: str) -> tuple[str, float]:
    name, colon, value = word.partition(":")
    try:
        return name, float(value) if colon else 1.0
    except ValueError:
        raise InputError(f"in {short_repr(word)}, what follows the colon is not a number") from None


def _words(text: str) -> list[str]:
    """Unicode's other spaces belong to a word."""
    return text.split() if text.isascii() else list(filter(None, text.replace("\t", " ").split(" ")))


def record(line: str) -> dict[str, Any]:
    head, *namespaces = line.split("|", limits.MAX_FIELDS)
    if not namespaces:
        raise InputError(NOT_TEXT_REASON if line == NOT_TEXT.decode() else "there is no | before the features")
    if len(line) > limits.MAX_TOKENS and line.count(" ") + line.count("\t") > limits.MAX_TOKENS:
        raise InputError(f"the row has more than {limits.MAX_TOKENS:,} tokens")
    words = _words(head)
    has_tag = bool(words) and (words[-1].startswith("'") or not head[-1].isspace())
    row: dict[str, Any] = {TAG: words.pop().removeprefix("'") if has_tag else None}
    if (len(words) > 2 and words[2].strip("+-0.")) or len(words) > 3:
        raise InputError(f"{short_repr(head)} is more than a label, a weight and a tag: a base score is not read")
    row[LABEL], row[WEIGHT] = words[0] if words else None, words[1] if len(words) > 1 else 1.0
    for text in namespaces:
        words = _words(text)
        name, scale = _valued(words.pop(0)) if words and not text[0].isspace() else ("", 1.0)
        if words:
            features = row.setdefault(name or _DEFAULT_NAMESPACE, {})
            if not isinstance(features, dict):
                raise InputError(f"a namespace cannot be called {TAG}")
            for word in words:
                token, value = _valued(word) if ":" in word else (word, 1.0)
                token = token or f"#{len(features)}"  # `:0.5` is known by its place
                features[token] = features.get(token, 0) + value * scale
    return row
