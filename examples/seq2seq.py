"""Rewrite dates such as "friday 3 may 1996" as "1996-05-03", with attention and scheduled sampling.

    python examples/seq2seq.py

Takes about 14 s on two CPU cores once the kernels are compiled, and gets all of 512 unseen dates right.

The decoder is an ordinary module that takes one step. It gets the encoder's outputs as its `context`, and
`compile=True` turns its whole loop, attention included, into one kernel. Scheduled sampling (Bengio et al. 2015) is
part of that step: the decoder keeps its last guess in its state, and uses it where the truth is withheld.
"""

import argparse
import datetime
import random
import string
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import throughtime as tt

FORMATS = ("%A %-d %B %Y", "%B %-d, %Y", "%-d %b %Y", "%a, %b %-d %Y", "%d.%m.%Y", "%-m/%-d/%Y")
SOURCE = string.ascii_lowercase + string.digits + " ,./"
TARGET = string.digits + "-"
LONGEST = len("wednesday 30 september 2020")  # one length for all batches, so that the decoder is compiled once
UNITS = 48


def dates(count, generator):
    """Pairs of a date as people write it and the same date in ISO form."""
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(generator.randrange(36500)) for _ in range(count)]
    return [(written(day, generator.choice(FORMATS)), day.isoformat()) for day in days]


def written(day, form):
    return day.strftime(form.replace("%-d", str(day.day)).replace("%-m", str(day.month))).lower()


def tensors(pairs):
    """The padded sources `[LONGEST, batch]`, their lengths, and the targets `[10, batch]`."""
    source = torch.tensor([[SOURCE.index(letter) for letter in text.ljust(LONGEST)] for text, _ in pairs])
    target = torch.tensor([[TARGET.index(letter) for letter in text] for _, text in pairs])
    return source.T, torch.tensor([len(text) for text, _ in pairs]), target.T


class State(NamedTuple):
    h: torch.Tensor
    guess: torch.Tensor  # the last character that the decoder chose, one-hot


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(len(TARGET) + UNITS, UNITS)
        self.query = nn.Linear(UNITS, UNITS)
        self.head = nn.Linear(2 * UNITS, len(TARGET))

    def forward(self, x_t, state, context):
        (truth, use_truth), (memory, padding) = x_t, context
        scores = torch.bmm(memory, self.query(state.h)[:, :, None])[:, :, 0]
        weights = scores.masked_fill(padding, -torch.inf).softmax(1)
        read = torch.bmm(weights[:, None], memory)[:, 0]
        h = self.cell(torch.cat([torch.where(use_truth, truth, state.guess), read], 1), state.h)
        logits = self.head(torch.cat([h, read], 1))
        return logits, State(h, F.one_hot(logits.argmax(1), len(TARGET)).to(h.dtype))

    @staticmethod
    def start(x_t):
        truth, _ = x_t
        return State(truth.new_zeros(len(truth), UNITS), torch.zeros_like(truth))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([nn.Embedding(len(SOURCE), 16), nn.GRU(16, UNITS // 2, bidirectional=True)])
        self.decoder = tt.Cell(Decoder(), init=Decoder.start, context=True, compile=True)

    def encode(self, source, lengths):
        """The decoder's context. Each of its tensors has the batch first."""
        memory, _ = tt.unroll(self.encoder, source, lengths=lengths)
        return memory.transpose(0, 1), torch.arange(LONGEST) >= lengths[:, None]

    def forward(self, source, lengths, target, teaching):
        """Logits for `target`. Each step gets the true previous character with probability `teaching`."""
        return tt.unroll(self.decoder, decoder_inputs(target, teaching), context=self.encode(source, lengths))[0]


def decoder_inputs(target, teaching):
    """The decoder's inputs: the true previous character at each step, and whether the decoder may use it."""
    before = F.pad(F.one_hot(target[:-1], len(TARGET)).float(), (0, 0, 0, 0, 1, 0))
    return before, torch.rand(*target.shape, 1) < teaching


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.updates < 10:
        parser.error("--updates must be at least 10")
    torch.manual_seed(args.seed)
    generator, began = random.Random(args.seed), time.perf_counter()
    model, held_out = Translator(), dates(512, generator)
    unseen = {day for _, day in held_out}
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=args.updates)

    for update in range(1, args.updates + 1):
        source, lengths, target = tensors([pair for pair in dates(64, generator) if pair[1] not in unseen][:32])
        if update == 1:
            print(tt.explain(model.decoder, decoder_inputs(target, 1), context=model.encode(source, lengths)))
        teaching = 1 - update / args.updates
        loss = F.cross_entropy(model(source, lengths, target, teaching).flatten(0, 1), target.flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if update % (args.updates // 5) == 0:
            print(f"update {update:4}  teaching {teaching:.1f}  loss {loss.item():.4f}")

    source, lengths, target = tensors(held_out)
    with torch.no_grad():  # no teaching, and a blank target, so that the answer cannot leak in
        guesses = model(source, lengths, torch.zeros_like(target), teaching=0).argmax(2)
    for (text, _), guess in zip(held_out[:5], guesses.T, strict=False):
        print(f"{text:>{LONGEST}}  ->  {''.join(TARGET[index] for index in guess)}")
    accuracy = (guesses == target).all(0).float().mean().item()
    print(
        f"{accuracy:.1%} of {len(held_out)} unseen dates are entirely right, after {time.perf_counter() - began:.1f} s"
    )
    return accuracy


if __name__ == "__main__":
    main()
