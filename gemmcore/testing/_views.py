"""Cases about where operands lie in memory."""

import torch

import gemmcore
from gemmcore import GemmSpec, SpecError
from gemmcore._reference.buffers import Snapshot, poison, viewed, with_stored
from gemmcore._reference.judging import check_result
from gemmcore._spec.prepared import unwrap
from gemmcore.formats._quantized import stored
from gemmcore.testing._subject import Skipped, Subject, unpacked, with_operand


def windows(subject: Subject) -> None:
    """a, b and out are each a window of a 1024 × 1024 buffer."""
    spec = subject.spec(unpacked(subject.problem(512, 512, 512)))
    for role, corner in (("a", 0), ("b", 128), ("out", 256)):
        tensor = stored(getattr(spec, role))
        buffer = poison(tensor.new_empty([max(1024, size + corner) for size in tensor.shape]), role)
        window = buffer[corner:, corner:][: tensor.shape[0], : tensor.shape[1]]
        spec = with_stored(spec, role, window.copy_(tensor))
    subject.check(spec)


def one_row_at_the_end(subject: Subject) -> None:
    """A row with strides (6288, 1) ends where its allocation does."""
    spec = subject.spec(subject.problem(1, 40, 2048).replace(m=1))
    a = stored(spec.a)
    subject.check(with_stored(spec, "a", a.new_empty(a.shape[1]).as_strided(a.shape, (6288, 1)).copy_(a)))


def misaligned_after_aligned(subject: Subject) -> None:
    """Alignment is looked at on every call, not only on the first of a shape."""
    problem = with_operand(subject.problem(), "bias")
    for role in problem.operands:
        base = unpacked(problem if role == "bias" else subject.problem())
        subject.check_problem(base)
        itemsize = stored(getattr(subject.spec(base), role)).itemsize
        subject.check_problem(with_operand(base, role, alignment=itemsize))


def broadcast_bias(subject: Subject) -> None:
    """The bias is a scalar, a column or a row."""
    problem = with_operand(subject.problem(), "bias", layout="packed")
    for index in ((0, 0), (0, slice(1)), (slice(None), slice(1)), (slice(1),)):
        spec = subject.spec(problem)
        assert spec.bias is not None
        subject.check(spec.replace(bias=spec.bias[index]))


def broadcast_operands(subject: Subject) -> None:
    """A batch shares its a or its b; all rows are one row."""
    for role in ("a", "b"):
        spec = subject.spec(unpacked(subject.problem()).replace(batch=(3,)))
        subject.check(spec.replace(**{role: getattr(spec, role)[0]}))
        spec = subject.spec(unpacked(subject.problem()))
        tensor = stored(getattr(spec, role))
        subject.check(with_stored(spec, role, tensor[:1].expand(tensor.shape)))


def leading_dimensions(subject: Subject) -> None:
    """a is [2, M / 2, K], [M, 1, K] or [K], and the result is a new tensor."""
    spec = subject.spec(subject.problem(6)).replace(out=None)
    if spec.bias is not None and spec.bias.dim() > 1:
        spec = spec.replace(bias=None)
    half = spec.a.shape[0] // 2
    halves = viewed(spec.a, lambda rows: rows[: 2 * half].unflatten(0, (2, half)))
    others = viewed(halves, lambda rows: rows.transpose(0, 1)), viewed(spec.a, lambda rows: rows[:, None])
    for a in (spec.a, halves, *others, spec.a[0]):
        subject.check(spec.replace(a=a))


def planned(subject: Subject) -> None:
    """One plan on a prepared weight serves several M."""
    spec = subject.spec(subject.problem(33).replace(prepared=True, bias=None)).replace(out=None)
    step = gemmcore.plan(spec)
    for m in (1, 33, 9, 1):
        rows = spec.replace(a=spec.a[: subject.support.m.nearest(m)])
        if subject.admits(rows.problem):
            check_result(step(rows.a), rows, exact=True)
            subject.computed.set()


def out_overlaps_an_operand(subject: Subject) -> None:
    spec = subject.spec(unpacked(subject.problem(8, 64, 64)).replace(bias=None))
    assert spec.out is not None
    for role in ("a", "b"):
        operand = stored(getattr(spec, role))
        memory = operand.new_zeros(operand.nbytes + spec.out.nbytes, dtype=torch.int8)
        inside = memory[: operand.nbytes].view(operand.dtype).view(operand.shape)
        out = memory[: spec.out.nbytes].view(spec.out.dtype).view(spec.out.shape)
        overlapping = with_stored(spec, role, inside).replace(out=out)
        snapshot = Snapshot(overlapping)
        subject.expect_error(SpecError, overlapping)
        snapshot.check(out_written=False)


def rows_far_apart(subject: Subject) -> None:
    """An operand's last row lies more than 2^31 elements from its first."""
    tried = False
    for role in ("a", "b", "out"):
        spec = subject.spec(subject.problem(3, 3))
        tensor = stored(getattr(spec, role))
        rows, columns = tensor.shape
        if rows > 1 and subject.admits(with_operand(spec.problem, role, layout="row")):
            stride = (2**31 // (rows - 1) // 16 + 1) * 16
            buffer = subject.empty(spec.problem.operands[role].format, (rows - 1) * stride + columns)
            spec = with_stored(spec, role, buffer.as_strided(tensor.shape, (stride, 1)).copy_(tensor))
            check_result(subject.run(spec), spec, exact=True)
            tried = True
    if not tried:
        raise Skipped("the kernel takes no row strides")


def huge_result(subject: Subject) -> None:
    """M = 65537, N = 32768, K = 64: the last rows lie past 2^31 elements."""
    if not subject.large:
        raise Skipped("large, and large cases were not asked for")
    spec = subject.spec(subject.problem(65537, 32768, 64).replace(bias=None))
    result = subject.run(spec)
    for rows in (slice(None, 130), slice(-130, None)):
        check_result(result[rows], GemmSpec(spec.a[rows], unwrap(spec.b), out_dtype=result.dtype), exact=True)


CASES = (
    windows,
    one_row_at_the_end,
    misaligned_after_aligned,
    broadcast_bias,
    broadcast_operands,
    leading_dimensions,
    planned,
    out_overlaps_an_operand,
    rows_far_apart,
    huge_result,
)
