"""What a backend needs besides `gemmcore`, `gemmcore.formats` and `gemmcore.jit`."""

from gemmcore._base.errors import LaunchRefused
from gemmcore._base.locks import fork_safe_lock
from gemmcore._base.overlap import extent
from gemmcore._functions.expression import Expression, Step
from gemmcore._problem.problem import LAYOUTS, MATRIX_LAYOUTS, MAX_ALIGNMENT, SCALE_KINDS, Fusion
from gemmcore._problem.support import ALLOWANCES
from gemmcore._problem.target import arch_matches
from gemmcore._spec.prepared import contiguous_copy
from gemmcore._spec.ready import consumers, first_tile_row, wait_on_host
from gemmcore.formats._codec import Quantizer, multiplied_a
from gemmcore.formats._registry import FormatRow, own_or_fp32, valid_rows
from gemmcore.plugin._batches import by_members, member
from gemmcore.plugin._tokens import token_bucket, token_buckets

__all__ = [
    "ALLOWANCES",
    "LAYOUTS",
    "MATRIX_LAYOUTS",
    "MAX_ALIGNMENT",
    "SCALE_KINDS",
    "Expression",
    "FormatRow",
    "Fusion",
    "LaunchRefused",
    "Quantizer",
    "Step",
    "arch_matches",
    "by_members",
    "consumers",
    "contiguous_copy",
    "extent",
    "first_tile_row",
    "fork_safe_lock",
    "member",
    "multiplied_a",
    "own_or_fp32",
    "token_bucket",
    "token_buckets",
    "valid_rows",
    "wait_on_host",
]
