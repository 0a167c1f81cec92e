"""Indexing, and calls that take the rows of many steps at once, against a plain loop."""

import oracle
import pytest
import torch
import torch.nn.functional as F

import throughtime as tt
from throughtime._ir.lowering import step as lowering

WEIGHT = torch.arange(16.0).view(4, 4).cos().requires_grad_()


def agrees(formula, batch=4, compile=True, padded=False, **options):
    """`formula` gets the input and the state, each ``[batch, 4]``. Its result is an output, and feeds the state."""

    def step(x_t, h):
        y = formula(x_t, h).reshape(len(x_t), -1)
        return y, (h @ WEIGHT + x_t + 0.3 * y.mean(1, True)).tanh()

    x = torch.randn(5, batch, 4, requires_grad=True)
    lengths = 5 - torch.arange(batch) * padded
    h, outputs = x[0].sin(), []
    for x_t in x:
        y, h = step(x_t, h)
        outputs.append(y)
    expected = torch.stack(outputs) * (torch.arange(5)[:, None] < lengths)[..., None]
    cell = tt.Cell(step, init=torch.sin, compile=compile)
    found = tt.unroll(cell, x, lengths=lengths if padded else None, **options)[0]
    oracle.close(*([y, torch.autograd.grad(y.sin().sum(), [x, WEIGHT])] for y in (found, expected)))


def rows(x):
    return torch.arange(len(x))


def slots(x, h):
    return h[:, :, None] * WEIGHT + x[:, None]


def written(tensor, indices, values):
    tensor[indices] = values
    return tensor


def on_the_diagonal(x, h):
    square = torch.ones(len(x), 4, 4)
    square.diagonal(dim1=1, dim2=2).copy_(h)
    return square @ x[:, :, None]


APART = {
    "one slot a row": lambda x, h: slots(x, h)[rows(x), x.argmax(1)],
    "several slots a row": lambda x, h: slots(x, h)[rows(x)[:, None], (x > 0).long() - 1],
    "axes that are not neighbours": lambda x, h: slots(x, h)[rows(x), :, x.argmax(1)],
    "rows on the second axis": lambda x, h: slots(x, h).transpose(0, 1)[x.argmax(1), rows(x)],
    "a table for each row": lambda x, h: WEIGHT[rows(x), h.argmax(1)] * x[:, 0],
    "a ring buffer": lambda x, h: written(slots(x, h), (rows(x), x.argmax(1)), h.sin()),
    "a write to a column": lambda x, h: written(slots(x, h), (rows(x), slice(None), x.argmax(1)), h.sin()),
    "a write of several": lambda x, h: written(h * 2, (rows(x)[:, None], x.topk(2).indices), h[:, :2]),
    "a table of one number": lambda x, h: torch.ones_like(h).gather(1, (x > 0).long()) * h,
    "diag_embed": lambda x, h: torch.diag_embed(h) @ x[:, :, None],
    "diagonal": lambda x, h: slots(x, h).diagonal(dim1=1, dim2=2),
    "a write to a diagonal": on_the_diagonal,
    "polar": lambda x, h: torch.polar(h.exp(), x).imag,
    "order statistics": lambda x, h: h.median(1).values + h.kthvalue(3).values + h.cummax(1).values.nansum(1),
    "scatter_reduce": lambda x, h: h.scatter_reduce(1, (x > 0).long(), x, "amax"),
    "matrix_exp": lambda x, h: torch.matrix_exp(0.2 * slots(x, h)),
}


@pytest.mark.parametrize("name", APART)
def test_steps_that_keep_their_rows_apart_get_the_kernel_with_padding(name):
    agrees(APART[name], padded=True, backend="fused")


@pytest.mark.parametrize(
    "index", [lambda: torch.arange(4).mul_(-1), lambda: torch.arange(-1, 3), lambda: torch.arange(4).flip(0)]
)
def test_other_indices_into_the_batch_are_not_taken_for_the_row_numbers(index):
    agrees(lambda x, h: slots(x, h)[index(), x.argmax(1)], backend="fused")


@pytest.fixture
def programs(monkeypatch):
    made = []
    monkeypatch.setattr(lowering, "check_own_gradients", lambda program, _: made.append(program))
    return made


def test_a_long_cumsum_has_a_short_program(programs):
    agrees(lambda x, h: (h * x).repeat(1, 128).cumsum(1) / 128, backend="fused")
    assert max(len(program.nodes) for program in programs) < 400


def test_a_lookup_reads_its_table_in_place(programs):
    table = torch.randn(1000, 4)
    agrees(lambda x, h: F.embedding((h[:, 0].abs() * 9).long(), table) + table[x.argmax(1)] * h, backend="fused")
    assert {node.op for program in programs for node in program.nodes if node.size >= table.numel()} == {"operand"}


@pytest.mark.parametrize(("batch", "stacked"), [(4, 4), (1, 1)])
@pytest.mark.parametrize("compile", [False, True])
def test_a_stack_of_matrices_as_long_as_the_batch_is_not_taken_for_its_rows(batch, stacked, compile):
    factors = torch.randn(stacked, 4, 4).tril(-1) + 3 * torch.eye(4)

    def whitened(x, h):
        return torch.linalg.solve_triangular(factors, slots(x, h)[:, :stacked, :, None], upper=False)

    agrees(whitened, batch, compile, window=tt.Sliding(5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("compile", [False, True])
def test_element_wise_kernels_that_do_not_broadcast_get_equal_shapes(batch, compile):
    def losses(x, h):
        shared = WEIGHT[0].expand_as(x)
        pairs = [(a.sigmoid(), b.sigmoid()) for a, b in ((shared, x), (x, h), (h, shared))]
        return sum(loss(*pair, reduction="none") for pair in pairs for loss in (F.binary_cross_entropy, F.huber_loss))

    agrees(losses, batch, compile, window=tt.Sliding(5))


@pytest.mark.filterwarnings("ignore:A Cell with compile=True runs as written")
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, h: h * torch.exp(x.detach(), out=torch.empty(0)),
        lambda x, h: x * torch.as_strided_copy(h * 2, (1, 2), (4, 1), 1).sum(),
    ],
    ids=["resized out", "as_strided_copy"],
)
def test_operations_on_the_memory_of_a_tensor_are_right(formula):
    agrees(formula, batch=1, window=tt.Sliding(5))


def largest(x):
    return torch.full(x.shape[1:], 2**64 - 1, dtype=torch.uint64)


@pytest.mark.filterwarnings("ignore:A Cell with compile=True runs as written")
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, h: h * torch.hash_tensor(x.detach(), 1, keepdim=True).to(h.dtype) / 2.0**64,
        lambda x, h: h * (x * 9).long().to(torch.uint64).to(h.dtype) / 2.0**64,
        lambda x, h: h * (x.detach().sigmoid() * 2.0**64).to(torch.uint64) / 2.0**64,
        lambda x, h: h * largest(x) / 2.0**64,
        lambda x, h: h * (x * 9).long().to(torch.uint32).to(h.dtype) / 2.0**32,
        lambda x, h: h * x.detach().to(torch.float8_e4m3fn).to(h.dtype),
    ],
    ids=["hash", "from int64", "from floats", "constant", "uint32", "float8"],
)
def test_dtypes_that_no_kernel_holds_keep_their_values(formula):
    agrees(formula, window=tt.Sliding(5))


class Spike(torch.autograd.Function):
    """Its backward pass makes tensors of Python numbers."""

    outside, slope = 0.0, 2.0

    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient * torch.tensor(Spike.slope)
        gradient[ctx.saved_tensors[0].abs() > 0.5] = Spike.outside
        return gradient


@pytest.mark.parametrize("window", [None, tt.Sliding(5), tt.RealTime()], ids=str)
def test_a_surrogate_gradient_may_assign_zero(window, monkeypatch):
    for slope in 2.0, 0.0, 3.0:
        monkeypatch.setattr(Spike, "slope", slope)
        agrees(lambda x, h: Spike.apply(h + x), window=window, backend="fused")


def test_a_number_that_a_backward_pass_assigns_may_change_between_calls(monkeypatch):
    def formula(x, h):
        return Spike.apply(h + x)

    for outside in 0.0, 0.5, 0.25, 0.0:
        monkeypatch.setattr(Spike, "outside", outside)
        agrees(formula, backend="fused")
