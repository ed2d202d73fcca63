"""Launches csrc_cuda/hopper/hopper.cu with a chosen config and pipeline."""

import math
from collections.abc import Callable

import torch

from gemmcore import GemmSpec, Launch, Problem, Target
from gemmcore.backends.cuda.kernels import scheduler
from gemmcore.backends.cuda.kernels.epilogue import batch_strides, expert_stride
from gemmcore.backends.cuda.kernels.hopper import tma
from gemmcore.backends.cuda.kernels.hopper.choice import INVARIANT_SPLITS, Plan
from gemmcore.backends.cuda.kernels.hopper.config import (
    LINE_BYTES,
    TENSOR_MAP,
    TRANSPOSED_STORE_TOKENS,
    WARP_ROWS,
    Config,
)
from gemmcore.backends.cuda.kernels.hopper.pipeline import EVICT_NORMAL, Pipeline
from gemmcore.backends.cuda.kernels.scheduler import Extent, Tiling
from gemmcore.backends.cuda.kernels.scheme import gain
from gemmcore.backends.cuda.runtime import launcher, leaving_room
from gemmcore.formats import stored
from gemmcore.plugin import consumers

VECTOR_COLUMNS = 8  # of a 16-bit result, in 16 bytes
TRANSPOSED_BOX_ROWS = 64  # values of K
UNMOVED = Extent(scheduler.MAX_SIZE, scheduler.MAX_SIZE)  # a last corner that no tile passes
_NO_MAP = bytes(TENSOR_MAP.size)


def build(plan: Plan, pipeline: Pipeline, problem: Problem, target: Target) -> Launch:
    """The launch for a plan's outputs, of a problem with at most one batch dimension."""
    config = plan.config
    rows, columns = config.in_order(*config.extents)
    # A pair of CTAs takes one of the scheduler's tiles.
    tiling = Tiling.of(
        problem, Extent(rows << pipeline.paired, columns), config.epilogue.sides, config.swapped
    )._replace(outputs=plan.outputs // config.epilogue.sides)
    start = _launcher(plan, pipeline, tiling.tiles, target)
    a_loads, b_loads = _a_loads(config, problem), _b_loads(config, pipeline, problem)
    pack_epilogue = config.epilogue.packer(problem, gain=gain(problem, config.scheme.a))
    start_streamed = leaving_room(start, target) if config.streams else None
    pack_tiles, box = tiling.packer(problem), _output_box(config)
    pack_apart = _packer(plan, pipeline, problem, _last_corner(plan, problem))
    # Tiles that overlap would apply the epilogue twice to a tensor that is the result.
    pack_in_place = _packer(plan, pipeline, problem, UNMOVED) if problem.epilogue else pack_apart
    swapped, transposed_b, tma_store = config.swapped, config.transposed_b, config.tma_store
    batch, has_experts = problem.batch, config.grouped
    view = tma.view if batch else tma.folded_view

    def launch(spec: GemmSpec, out: torch.Tensor) -> None:
        a = tma.operand(view(stored(spec.a)), a_loads)
        b = tma.operand(tma.view(spec.b.mT if transposed_b else stored(spec.b)), b_loads)
        in_place = spec.epilogue and any(each.data_ptr() == out.data_ptr() for each in spec.epilogue.tensors)
        arguments = (pack_in_place if in_place else pack_apart)(
            rows=b if swapped else a,
            columns=a if swapped else b,
            out=tma.descriptor(view(out), box) if tma_store else _NO_MAP,
            epilogue=pack_epilogue(spec, out),
            out_batch_stride=batch_strides(out, 1)[0] if batch else 0,
            bias_batch_stride=batch_strides(spec.bias, 1)[0]
            if batch
            else has_experts and expert_stride(spec.bias),
            tiles=pack_tiles(spec),
        )
        if start_streamed and spec.ready:
            start_streamed(arguments, spec.ready)
        else:
            start(arguments)

    return launch


def _launcher(plan: Plan, pipeline: Pipeline, tiles: int, target: Target) -> Callable[[bytes], None]:
    """At most one persistent CTA for each SM; or with split-K, a cluster for each tile."""
    config, splits, pair = plan.config, plan.splits, 1 + pipeline.paired
    sms = consumers(target.multiprocessors) if config.streams else target.multiprocessors
    blocks = tiles if splits > 1 else min(tiles, sms // pair) * pair
    storage = config.storage(splits)
    needed = pipeline.stages * pipeline.stage_lines * storage.line_bytes + storage.other_bytes
    # With over half of the shared memory, no CTA of the next kernel starts beside one of this.
    shared_bytes = max(needed, target.shared_memory // 2)
    return launcher(
        config.program(), target, (blocks, splits), shared_bytes, cluster=(pair, splits), pdl=True
    )


def _packer(plan: Plan, pipeline: Pipeline, problem: Problem, last: Extent) -> Callable[..., bytes]:
    lines, longer_splits = divmod(max(plan.splits, math.ceil(problem.k / plan.config.line_k)), plan.splits)
    first = Extent(*plan.config.in_order(0, plan.first // plan.config.epilogue.sides))
    fields = {
        "paired": pipeline.paired,
        "first_row": first.rows,
        "first_column": first.columns,
        "last_row": last.rows,
        "last_column": last.columns,
        "lines": lines,
        "longer_splits": longer_splits,
        "inboxes_in_ring": plan.config.storage(plan.splits).inboxes_in_ring,
        "stage_lines": pipeline.stage_lines,
        "stages": pipeline.stages,
    }
    return plan.config.program().arguments.packer(plan=fields, k=problem.k)


def _last_corner(plan: Plan, problem: Problem) -> Extent:
    """Where the last tile starts, moved back. Along N that is a whole vector, or a packing's piece."""
    config = plan.config
    if problem.gated or problem.groups:
        return UNMOVED
    whole_n = problem.n + -problem.n % (WARP_ROWS if config.fragments else VECTOR_COLUMNS)
    last_m, last_n = max(0, problem.m - config.extents.a), max(0, whole_n - config.extents.b)
    if problem.b.scale == "block" and not config.swapped:
        last_n = problem.n  # the columns of a tile must stay within their block
    last = Extent(*config.in_order(last_m, last_n))
    # Two tiles that share a row must give it the same bits, whichever stores them last.
    return last if plan.splits in INVARIANT_SPLITS else last._replace(rows=UNMOVED.rows)


def _output_box(config: Config) -> tma.Box:
    if config.swapped:
        sums, sides = config.epilogue.sums, config.epilogue.sides
        return tma.Box(2 * WARP_ROWS * sides // sums, min(config.columns, TRANSPOSED_STORE_TOKENS) // sides)
    return tma.Box(LINE_BYTES, WARP_ROWS)


def _a_loads(config: Config, problem: Problem) -> tma.Loads:
    rows = min(config.extents.a, problem.m)
    return tma.Loads(tma.Box(LINE_BYTES, rows), EVICT_NORMAL, line_bytes=rows * config.widths.a)


def _b_loads(config: Config, pipeline: Pipeline, problem: Problem) -> tma.Loads:
    """Each side, or each CTA of a pair, has half of the rows. A repacked tensor's row holds one warp's."""
    rows, width, piece = config.extents.b, config.widths.b, WARP_ROWS if config.fragments else 1
    is_halved = config.epilogue.sides == 2 or pipeline.paired
    if not (is_halved or config.transposed_b):
        rows = min(rows, problem.n + -problem.n % piece)
    box_rows = (TRANSPOSED_BOX_ROWS if config.transposed_b else rows // piece) >> is_halved
    box = tma.Box(piece * width // config.b_boxes if config.fragments else min(width, LINE_BYTES), box_rows)
    return tma.Loads(
        box,
        pipeline.b_policy,
        rows * width,
        pipeline.prefetch_lines,
        problem.prepared,
        problem.n // 2 // piece,
    )
