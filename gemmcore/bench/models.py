"""The layer shapes of a dozen public models: one half to fit the kernels' estimates on, and one to report."""

from typing import NamedTuple

Shape = tuple[int, int]
"""N and K."""


class Model(NamedTuple):
    """The sizes in its config.json, and the tensor-parallel ranks that it is cut for."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    ranks: int

    def shapes(self) -> tuple[Shape, ...]:
        """Of one rank: query, key and value; attention output; gate and up; down."""
        queries, inner = self.heads * self.head_size // self.ranks, self.intermediate // self.ranks
        keys = max(1, self.kv_heads // self.ranks) * self.head_size
        hidden = self.hidden
        return (queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)


FITTED = {
    "Llama-3.1-8B": Model(4096, 14336, 32, 8, 128, ranks=1),
    "Llama-3.1-70B": Model(8192, 28672, 64, 8, 128, ranks=8),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, ranks=1),
    "Qwen2.5-7B": Model(3584, 18944, 28, 4, 128, ranks=1),
    "Qwen3-4B": Model(2560, 9728, 32, 8, 128, ranks=2),
    "Gemma-2-27B": Model(4608, 36864, 32, 16, 128, ranks=4),
}
REPORTED = {
    "Qwen2.5-14B": Model(5120, 13824, 40, 8, 128, ranks=1),
    "Qwen3-32B": Model(5120, 25600, 64, 8, 128, ranks=2),
    "Phi-3-mini": Model(3072, 8192, 32, 32, 96, ranks=1),
    "Gemma-3-27B": Model(5376, 21504, 32, 16, 128, ranks=2),
    "Yi-34B": Model(7168, 20480, 56, 8, 128, ranks=4),
    "Mistral-Large-2": Model(12288, 28672, 96, 8, 128, ranks=8),
}


def shapes_of(models: dict[str, Model]) -> tuple[Shape, ...]:
    return tuple(dict.fromkeys(shape for model in models.values() for shape in model.shapes()))
