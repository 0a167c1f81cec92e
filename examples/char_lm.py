"""Train a character model on any text file, by truncated BPTT, and let it write.

    python examples/char_lm.py FILE

On the 1.1 MB Tiny Shakespeare (from karpathy/char-rnn) it takes about 35 s on two CPU cores and reaches 1.56
nats per character on the last tenth of the text. With no file it reads Python's own reference manual.

`tt.StreamLoader` spreads the text over the rows of the batch. Validation runs in the middle of an epoch, inside
`tt.fresh`, so that it does not disturb the training state. Sampling calls `step` for one character at a time.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import torch
from torch import nn

import throughtime as tt

BATCH_SIZE = 32
STEPS = 48  # characters between updates
MOST_HELD_OUT = 200_000  # characters; on a large file, a whole tenth would take longer than the training


class CharModel(nn.Module):
    def __init__(self, characters, units):
        super().__init__()
        self.embedding = nn.Embedding(characters, 32)
        self.rnn = tt.Stateful(nn.LSTM(32, units))
        self.head = nn.Linear(units, characters)

    def forward(self, item):
        """Return the loss at each real step of a `StreamLoader` item."""
        x, y = item.data
        hidden = self.rnn(self.embedding(x), starts=item.starts, lengths=item.lengths)
        return nn.functional.cross_entropy(self.head(hidden[item.mask]), y[item.mask], reduction="none")


@torch.no_grad()
def validate(model, loader):
    with tt.fresh(model):
        return torch.cat([model(item) for item in loader]).mean().item()


@torch.no_grad()
def sample(model, first, length, temperature):
    codes = [first]
    with tt.fresh(model):
        for _ in range(length):
            logits = model.head(model.rnn.step(model.embedding(codes[-1])))
            codes.append(torch.distributions.Categorical(logits=logits / temperature).sample())
    return torch.cat(codes).tolist()


def read_text(path):
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]  # with a sample of one byte, the first that fits is used
    text = charset_normalizer.from_path(path, steps=1, chunk_size=1, threshold=100, cp_isolation=encodings).best()
    return "\n".join(str(text).splitlines())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="the text to learn from")
    parser.add_argument("--updates", type=int, default=1200)
    parser.add_argument("--units", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a small model and few updates")
    parser.add_argument("--out", type=Path, default=Path("out/char_lm"), help="the folder for the sample")
    args = parser.parse_args(argv)
    updates, units = (80, 48) if args.quick else (args.updates, args.units)
    if min(updates, units, args.temperature) <= 0:
        parser.error("--updates, --units and --temperature must be positive")
    try:
        text = read_text(args.file) if args.file else "\n".join(topics.values())
    except OSError as error:
        parser.error(f"cannot read {args.file}: {error.strerror}")
    if len(text) < 100:
        parser.error(f"{args.file} has {len(text)} characters; give a text of at least 100")
    began = time.perf_counter()

    alphabet = sorted(set(text))
    code_of = {character: code for code, character in enumerate(alphabet)}
    codes = torch.tensor([code_of[character] for character in text])
    train, held_out = (
        # Each row of the batch begins with no context, so a short text gets few rows.
        tt.StreamLoader([(part[:-1], part[1:])], min(BATCH_SIZE, 1 + len(part) // 1000), STEPS)
        for part in codes.tensor_split([len(codes) - min(len(codes) // 10, MOST_HELD_OUT)])
    )

    torch.manual_seed(args.seed)
    model = CharModel(len(alphabet), units)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, 2 * (1 - done / updates)))

    epochs = itertools.chain.from_iterable(itertools.repeat(train))  # each epoch's first item resets every row
    for update, item in enumerate(itertools.islice(epochs, updates), 1):
        loss = model(item).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if update % 300 == 0 or update == updates:
            nats, seconds = validate(model, held_out), time.perf_counter() - began
            print(f"update {update:4}  training {loss.item():.3f}  validation {nats:.3f} nats/char  {seconds:.0f} s")

    written = "".join(alphabet[code] for code in sample(model, codes[:1], 400, args.temperature))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "sample.txt").write_text(written, encoding="utf-8")
    written = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in written)
    encoding = sys.stdout.encoding or "utf-8"
    print("\n" + written.encode(encoding, "replace").decode(encoding))
    return nats


if __name__ == "__main__":
    main()
