"""bart-large-cnn's summaries in meshloom and in `transformers`, each with only the folder's own settings.

It runs in the environment of `make test`, and takes the path of a gzipped JSON list of records with a
`source`, such as XSum's articles. It summarises the first two, and the longest that fits the model.
"""

import gzip
import json
import sys
from pathlib import Path

import transformers

import meshloom as ml

MODEL = "facebook/bart-large-cnn"

transformers.logging.set_verbosity_error()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
sources = [record["source"] for record in json.loads(gzip.decompress(Path(sys.argv[1]).read_bytes()))]
lengths = {source: len(tokenizer(source).input_ids) for source in sources}
fitting = [source for source in sources if lengths[source] <= model.config.max_position_embeddings]
articles = [*fitting[:2], max(fitting, key=lengths.__getitem__)]

theirs = [model.generate(**tokenizer(article, return_tensors="pt"))[0, 1:].tolist() for article in articles]
del model
ours = ml.generate(MODEL, articles, dtype="float32")
for article, generated, expected in zip(articles, ours, theirs, strict=True):
    verdict = "the same" if generated["ids"] == expected else "other"
    print(f"{lengths[article]:,} tokens give {verdict} {len(expected)} tokens: {generated['text']}")
sys.exit([each["ids"] for each in ours] != theirs)
