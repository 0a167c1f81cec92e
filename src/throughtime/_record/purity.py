"""Whether a recorded step is a function of its arguments alone."""

from .._autograd.capture_mode import address
from .recording import Recording, Ref, refs_in

# Tests, as in an assertion, with the outcome that would also hold for any subset of the rows.
_UNANIMOUS = {"all": True, "is_all_true": True, "any": False, "is_any_true": False}


def data_reads(recording: Recording) -> list[Ref] | None:
    """The tensors that the step asserts something of, for all rows. None if it reads its data in any other way."""
    data, tested = recording.derived(ref.root for ref in recording.inputs), []
    if any(op.sizes_by_data and any(ref.root in data for ref in op.inputs) for op in recording.ops):
        return None
    for ref in (ref for read in recording.reads if not read.validates for ref in read.refs if ref.root in data):
        makers = [op for op in recording.ops if not op.is_view and ref.root in {r.root for r in op.results}]
        value = recording.roots[ref.root].tensor
        if len(makers) != 1 or value.numel() != 1 or _UNANIMOUS.get(makers[0].name.strip("_")) is not value.item():
            return None
        tested += makers[0].inputs
    return tested


def why_opaque(recording: Recording) -> str | None:
    """Why the recording may not show all that the step computes, or None if it does."""
    if not recording.dense:
        return "it uses a sparse, nested or subclassed tensor, or assigns to .data"
    empty = {ref.root for op in recording.ops if "empty" in op.name for ref in op.results}
    empty -= {ref.root for op in recording.ops for ref in op.writes}
    used = [*(ref for op in recording.ops if not op.is_view for ref in op.inputs), *recording.outputs]
    used += refs_in([recording.gradients, [ref for _, ref in recording.sources]])
    return (
        "code outside torch fills a tensor" if any(ref.root in empty and 0 not in ref.shape for ref in used) else None
    )


def outside_read(recording: Recording) -> set[int]:
    """The storages outside the step on which its results can depend."""
    read = [*recording.outputs, *(ref for each in recording.reads for ref in each.refs)]
    roots = [recording.roots[ref.root] for ref in (*read, *(ref for op in recording.needed(read) for ref in op.inputs))]
    return {address(root.tensor) for root in roots if root.kind == "outside"}
