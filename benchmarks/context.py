"""Does a pretrained model use its context? Scores an export through `transformers`, on masks drawn here.

benchmarks/.peers/bin/python benchmarks/context.py RUN/export TRAIN.gz HELD_OUT.gz
"""

import gzip
import sys

import torch
import transformers

LENGTH = 128
export, training_file, held_out_file = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(export)
model = transformers.BertForPreTraining.from_pretrained(export).eval()
torch.manual_seed(0)


def read(path: str) -> torch.Tensor:
    with gzip.open(path, "rt") as file:
        return torch.tensor(tokenizer(file.read(), add_special_tokens=False, verbose=False)["input_ids"])


@torch.no_grad()
def loss(tokens: torch.Tensor, masked: torch.Tensor, targets: torch.Tensor) -> float:
    inputs = tokens.masked_fill(masked, tokenizer.mask_token_id)
    hidden = torch.cat([model.bert(rows).last_hidden_state for rows in inputs.split(64)])
    return torch.nn.functional.cross_entropy(model.cls.predictions(hidden[masked]), targets).item()


text = read(held_out_file)
text = text[: len(text) // (LENGTH - 2) * (LENGTH - 2)].view(-1, LENGTH - 2)
tokens = torch.nn.functional.pad(text, (1, 1), value=tokenizer.sep_token_id)
tokens[:, 0] = tokenizer.cls_token_id
masked = torch.nn.functional.pad(torch.rand(text.shape) < 0.15, (1, 1))
targets = tokens[masked]

shuffled = tokens.clone()
for row, is_masked in zip(shuffled, masked, strict=True):
    indices = (~is_masked).nonzero()[1:-1, 0]
    row[indices] = row[indices[torch.randperm(len(indices))]]

counts = read(training_file).bincount(minlength=model.config.vocab_size) + 1
print(f"{len(targets):,} held-out [MASK] positions, loss in nats")
print(f"from token frequencies    {-(counts / counts.sum()).log()[targets].mean():.2f}")
print(f"the model                 {loss(tokens, masked, targets):.2f}")
print(f"the model, words shuffled {loss(shuffled, masked, targets):.2f}")
