"""What a backend needs besides `gemmcore`, `gemmcore.formats` and `gemmcore.jit`."""

from gemmcore._base.errors import LaunchRefused
from gemmcore._base.locks import fork_safe_lock
from gemmcore._base.overlap import extent
from gemmcore._functions.expression import GATINGS, Expression, Step
from gemmcore._problem.problem import KINDS, LAYOUTS, MATRIX_LAYOUTS, MAX_ALIGNMENT, Fusion, Moe
from gemmcore._problem.rules import SCALE_KINDS
from gemmcore._problem.support import ALLOWANCES
from gemmcore._problem.target import arch_matches
from gemmcore._spec.prepared import contiguous_copy
from gemmcore._spec.ready import consumers, first_tile_row, wait_on_host
from gemmcore.formats._codec import Quantizer, multiplied_a
from gemmcore.formats._registry import FormatRow, own_or_fp32, valid_rows
from gemmcore.plugin._batches import by_members, folding_tokens, member
from gemmcore.plugin._groups import GroupTiles, group_ends, group_tiles
from gemmcore.plugin._moe import by_grouped_gemms, by_token_steps, grouped_gemms_scratch
from gemmcore.plugin._tokens import token_bucket, token_buckets

__all__ = [
    "ALLOWANCES",
    "GATINGS",
    "KINDS",
    "LAYOUTS",
    "MATRIX_LAYOUTS",
    "MAX_ALIGNMENT",
    "SCALE_KINDS",
    "Expression",
    "FormatRow",
    "Fusion",
    "GroupTiles",
    "LaunchRefused",
    "Moe",
    "Quantizer",
    "Step",
    "arch_matches",
    "by_grouped_gemms",
    "by_members",
    "by_token_steps",
    "consumers",
    "contiguous_copy",
    "extent",
    "first_tile_row",
    "folding_tokens",
    "fork_safe_lock",
    "group_ends",
    "group_tiles",
    "grouped_gemms_scratch",
    "member",
    "multiplied_a",
    "own_or_fp32",
    "token_bucket",
    "token_buckets",
    "valid_rows",
    "wait_on_host",
]
