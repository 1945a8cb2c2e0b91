"""Text in chunks that a tokenizer can take, and a sample of them to train one on."""

from collections.abc import Iterable, Iterator

SAMPLE_CHARACTERS = 16 << 20


def split_text(text: str, limit: int = 1 << 16) -> Iterator[str]:
    """`text`, cut before spaces: a tokenizer needs a hundred times the memory of the text it is given."""
    start = 0
    while len(text) - start > limit:
        space = text.rfind(" ", start + 1, start + limit)
        stop = space if space > 0 else start + limit
        yield text[start:stop]
        start = stop
    yield text[start:]


def even_sample(texts: Iterable[str]) -> list[str]:
    """Every n-th chunk of the texts, for the least power of two that keeps the sample within its size."""
    sample: list[str] = []
    stride = 1
    characters = 0
    chunks = (chunk for text in texts for chunk in split_text(text))
    for index, text in enumerate(chunks):
        if index % stride == 0:
            sample.append(text)
            characters += len(text)
            if characters > SAMPLE_CHARACTERS:
                sample = sample[::2]
                stride = stride * 2
                characters = sum(map(len, sample))
    return sample
