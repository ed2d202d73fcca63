"""What a model's layers share while it loads. After the last, it warms the kernels up and logs them."""

import collections
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger

from gemmcore._base.errors import SpecError
from gemmcore._selection.choice import select
from gemmcore._selection.registry import target_of
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.checkpoints.layout import Loaded
from gemmcore.integrations.vllm.options import Options
from gemmcore.integrations.vllm.sources import Source, cut
warm_up = lambda *a: None
Layer = torch.nn.Module

logger = init_logger("vllm.gemmcore")  # vLLM shows only its own loggers

SHOWN_TOKENS = (1, 64)
"""The summary names the kernels at these sizes, and at the largest."""


class Unreadable(SpecError):
    """A module whose tensors contradict the config. vLLM's own method might load it wrongly."""


class Startup:
    def __init__(self, vllm_config: Any) -> None:
        self.options = Options.of(vllm_config.additional_config)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        self._max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._max_gathered = self._max_tokens * vllm_config.parallel_config.data_parallel_size
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet()
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passed_on = 0

    def try_cuts(self, source: Source, k: int, share: int, dtype: torch.dtype) -> None:
        """Raise `SpecError` unless every rank can have its share of a module's K columns."""
        try:
            whole = source.read(source.listed or source.dummy(_SOME_ROWS, k, dtype, "meta"), dtype)
        except SpecError as error:
            raise Unreadable(str(error)) from None
        for first in range(0, k, share):
            self.options.applied(cut(whole, columns=slice(first, first + share)))

    def finished(self, part: Loaded) -> Loaded:
        """A rank's part of a module, as it will run."""
        part = self.options.applied(part)
        if part.activations.unmet:
            logger.warning_once("%s", part.activations.unmet)
        return part

    def take(self, layer: Any) -> None:
        self._waiting.add(layer)

    def pass_on(self, name: str, method: object, reason: object) -> None:
        self._passed_on += 1
        logger.warning("gemmcore leaves %s to vLLM's %s: %s", name, type(method).__name__, reason)

    def loaded(self, layer: Any) -> None:
        """vLLM is done with a layer. After the last it profiles, compiles, and captures its graphs."""
        if layer not in self._waiting:
            return
        self._waiting.remove(layer)
        self._loaded.add(layer)
        if not self._waiting:
            layers, self._loaded = list(self._loaded), weakref.WeakSet()
            self._summarise(layers)
            warm_up(torch.nn.ModuleList(map(_Calls, layers)), self._max_gathered)

    def _summarise(self, layers: Sequence[Any]) -> None:
        specs = [spec for layer in layers for spec in layer.quant_method.samples(layer, 2)]
        examples = {spec.problem: spec for spec in specs}
        lines = [
            f"  {count} × {self._line(examples[problem])}"
            for problem, count in collections.Counter(spec.problem for spec in specs).items()
        ]
        logger.info(
            "gemmcore runs %d layers, and leaves %d to vLLM:\n%s",
            len(layers),
            self._passed_on,
            "\n".join(sorted(lines)),
        )

    def _line(self, spec: GemmSpec) -> str:
        problem = spec.problem
        weight = f"{problem.b.format} {problem.b.scale or ''}".strip()
        experts = f"{problem.groups} experts of " if problem.kind == "moe" else ""
        activations = f", activations in {spec.quantize_a}" if spec.quantize_a else ""
        sizes = [each for each in SHOWN_TOKENS if each < self._max_tokens] + [self._max_tokens]
        target = target_of(spec.a.device)
        kernels = (
            f"{select(problem.replace(m=m), target, None, here=True).kernel} at M = {m}" for m in sizes
        )
        return f"{experts}{problem.n} × {problem.k} in {weight}{activations}: {', '.join(kernels)}"


_SOME_ROWS = 128


class _Calls(Layer):
    """One of vLLM's layers, as `warm_up` sees it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._samples = lambda tokens: layer.quant_method.samples(layer, tokens)
        self.weight = next(layer.parameters()).data

    def _specs(self, tokens: int, dtype: torch.dtype | None) -> Iterator[GemmSpec]:
        yield from self._samples(tokens)
