"""What the tiled kernel for quantised weights fixes at compile time, its storage, and its arguments."""

import functools
from typing import NamedTuple

from gemmcore.backends.cuda import packings
from gemmcore.backends.cuda.kernels import scheduler
from gemmcore.backends.cuda.kernels.epilogue import Epilogue
from gemmcore.backends.cuda.kernels.scheme import Scheme
from gemmcore.backends.cuda.runtime import Program, include
from gemmcore.jit import I32, I64, PLAIN, POINTER, ConfigValue, Functions, Struct

GROUP_ROWS, LINE_K = packings.GROUP_ROWS, packings.LINE_K
STAGE_ALIGNMENT = 128
SUM_BYTES = 4

OPERANDS = Struct(a=POINTER, b=POINTER, a_stride=I64, b_stride=I64, k=I32, prepared=I32)


class Tile(NamedTuple):
    """What one CTA computes, and how."""

    tokens: int
    groups: int
    """Of 16 rows, for each warp."""
    team_warps: int
    teams: int

    @property
    def rows(self) -> int:
        return GROUP_ROWS * self.groups * self.team_warps

    @property
    def warps(self) -> int:
        return self.teams * self.team_warps


class Config(NamedTuple):
    """What is fixed at compile time: the Config of tiled_quant/tiled_quant.cu."""

    scheme: Scheme
    tile: Tile = Tile(8, 1, 1, 1)
    stages: int = 0
    fragments: bool = False
    """Whether b has the packing of that name."""
    scaled_tokens: bool = False
    """Whether a has a scale for each line."""
    widens: bool = False
    """Whether FP8 operands are multiplied in fp16."""
    expands: bool = False
    """Whether a launch of its own first widens FP8 activations to fp16, which the scheme then has."""
    grouped: bool = False
    functions: Functions = PLAIN

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(True, self.functions)

    @property
    def scheduler(self) -> scheduler.Scheduler:
        return scheduler.grouped(swapped=True) if self.grouped else scheduler.BATCHED

    @property
    def sum_type(self) -> str:
        return "float" if self.scheme.blocked else self.scheme.activations.accumulator

    @property
    def promotes_lines(self) -> bool:
        """Whether each line has accumulators of its own."""
        return self.scheme.blocked or (self.scheme.a == "fp8_e4m3" and not self.widens)

    @property
    def weight_bytes(self) -> int:
        """Of a team's line."""
        weights = self.scheme.weights
        group = packings.line_bytes(weights) if self.fragments else int(GROUP_ROWS * LINE_K * weights.bytes)
        return self.tile.rows // GROUP_ROWS * group

    @property
    def stage_bytes(self) -> int:
        """In the rings of all teams."""
        scales = self.tile.tokens * self.scaled_tokens + self.tile.rows * self.scheme.blocked
        size = self.weight_bytes + self.tile.tokens * int(LINE_K * self.scheme.activations.bytes) + 4 * scales
        return self.tile.teams * (size + -size % STAGE_ALIGNMENT)

    @property
    def shared_bytes(self) -> int:
        """The scheduler's table, the rings and the output tile use the same memory, in turn."""
        output = SUM_BYTES * self.tile.teams * self.tile.tokens * self.tile.rows
        return max(self.grouped * scheduler.GROUP_TABLE_BYTES, self.stages * self.stage_bytes, output)

    def program(self) -> Program:
        return _program(self)


@functools.lru_cache(1024)
def _program(config: Config) -> Program:
    scheme, tile = config.scheme, config.tile
    if config.fragments:
        weights = f"FragmentWeights<Decoder, {packings.piece_bytes(scheme.weights)}>"
    else:
        weights = "PlainWeights<Decoder>" if scheme.decodes else "StoredWeights<Decoder>"
    members: dict[str, ConfigValue] = {
        "kTokens": tile.tokens,
        "kGroups": tile.groups,
        "kTeamWarps": tile.team_warps,
        "kTeams": tile.teams,
        "kStages": config.stages,
        "kBlockScales": scheme.blocked,
        "kScaledTokens": config.scaled_tokens,
        "kWidens": config.widens,
        "Decoder": scheme.weights.decoder_to(scheme.a),
        "Weights": weights,
        "Scheduler": config.scheduler.type,
        "Epilogue": config.epilogue.type,
    }
    arguments = Struct(
        operands=OPERANDS,
        epilogue=config.epilogue.struct,
        b_expert_stride=I64,
        bias_expert_stride=I64,
        split_stride=I64,
        tiles=config.scheduler.arguments,
        split_lines=I32,
        skips_usual=I32,
    )
    source = include("tiled_quant/tiled_quant.cu")
    return Program(
        source, "TiledQuant<Config>", 32 * tile.warps, arguments, config=members, functions=config.functions
    )
