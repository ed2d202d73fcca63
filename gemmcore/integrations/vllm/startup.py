"""What a model's layers share while it loads. After the last, it warms the kernels up and logs them."""

import collections
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from gemmcore._base.errors import SpecError
from gemmcore._base.version import __version__
from gemmcore._dispatch.warm_up import MAX_TOKENS, warm_up
from gemmcore._selection.choice import winner
from gemmcore._selection.registry import target_of
from gemmcore._spec.spec import GemmSpec
from gemmcore._weights.checkpoints.layout import Loaded
from gemmcore.integrations.vllm.options import NAME, Options

logger = init_logger(f"vllm.{NAME}")  # vLLM shows only its own loggers

SHOWN_TOKENS = (1, 64)
"""The summary names the kernels at these sizes, and at the largest."""
LAYOUTS_KEY = f"{NAME}_layouts"


class Startup:
    """A method that it takes has `templates(layer)`: the specs that a call runs, for `warm_up`."""

    def __init__(self, vllm_config: Any) -> None:
        offload = vllm_config.offload_config
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            raise SpecError("gemmcore cannot offload weights; drop --cpu-offload-gb and --offload-group-size")
        self._additional = vllm_config.additional_config
        self.options = Options.of(self._additional)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.is_dummy = vllm_config.load_config.load_format == "dummy"
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        gathered = tokens * vllm_config.parallel_config.data_parallel_size  # experts see all replicas' tokens
        self._max_tokens: int = min(gathered, MAX_TOKENS)
        self._waiting: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._templates: list[GemmSpec] = []
        self._taken = self._passed_on = 0

    def finished(self, part: Loaded) -> Loaded:
        """A rank's part of a module, as it will run."""
        part = self.options.applied(part)
        if part.activations.unmet:
            logger.warning_once("%s", part.activations.unmet)
        return part

    def take(self, layer: Any, method: object) -> None:
        self._waiting[layer] = method

    def pass_on(self, name: str, method: object, reason: object) -> None:
        self._passed_on += 1
        logger.warning("gemmcore leaves %s to vLLM's %s: %s", name, type(method).__name__, reason)

    def loaded(self, layer: Any) -> None:
        """vLLM is done with a layer. After the last it profiles, compiles, and captures its graphs."""
        if (method := self._waiting.pop(layer, None)) is None:  # a reload
            return
        self._templates += method.templates(layer)  # type: ignore[attr-defined]
        self._taken += 1
        # Some models give a layer another method once it is built.
        if not any(getattr(each, "quant_method", None) is own for each, own in self._waiting.items()):
            templates, self._templates = self._templates, []
            warm_up(templates, self._max_tokens)
            self._key_compile_cache(templates)
            self._summarise(templates)

    def _key_compile_cache(self, templates: Sequence[GemmSpec]) -> None:
        """A graph names its weights' layouts, which depend on our version, plugins and settings.

        vLLM runs a cached graph with no guards, and `additional_config` is the part of its key that is ours.
        """
        text = "\n".join([__version__, *(each.problem.model_dump_json() for each in templates)])
        if isinstance(self._additional, dict):
            digests = {*self._additional.get(LAYOUTS_KEY, ()), hashlib.sha256(text.encode()).hexdigest()}
            self._additional[LAYOUTS_KEY] = sorted(digests)  # a draft model adds its own

    def _summarise(self, templates: Sequence[GemmSpec]) -> None:
        examples = {each.problem: each for each in templates}
        counts = collections.Counter(each.problem for each in templates)
        lines = [f"  {count} × {self._line(examples[problem])}" for problem, count in counts.items()]
        heading = f"gemmcore runs {self._taken} layers, and leaves {self._passed_on} to vLLM:"
        logger.info("%s", "\n".join([heading, *lines]))
        self._taken = self._passed_on = 0

    def _line(self, spec: GemmSpec) -> str:
        problem, target = spec.problem, target_of(spec.a.device)
        experts = f"{problem.groups} experts of " if problem.moe else ""
        notes = [f"{problem.b.format} {problem.b.scale or ''}".strip()]
        notes += [f"activations in {spec.quantize_a}"] * bool(spec.quantize_a)
        notes += ["batch-invariant"] * spec.batch_invariant
        sizes = [each for each in SHOWN_TOKENS if each < self._max_tokens] + [self._max_tokens]
        kernels = (f"{winner(problem.replace(m=m), target, here=True)} at M = {m}" for m in sizes)
        return f"{experts}[{problem.n}, {problem.k}] in {', '.join(notes)}: {', '.join(kernels)}"
