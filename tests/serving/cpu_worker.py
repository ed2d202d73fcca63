"""Lets the engine generate on a CPU: `--worker-cls cpu_worker.Worker`, with TRITON_INTERPRET=1.

The official wheel has no CPU kernels. Its Triton kernels, attention among them, run in the interpreter.
"""

import torch
from vllm.config import CompilationMode
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl
from vllm.v1.worker.cpu_worker import CPUWorker


class Attention(TritonAttentionImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        """vLLM's launcher for this one asks for a CUDA device."""
        (tokens,) = torch.where(slot_mapping >= 0)
        slots, block = slot_mapping[tokens], kv_cache.shape[2]
        kv_cache[slots // block, :, slots % block] = torch.cat([key, value], -1)[tokens]


@register_backend(AttentionBackendEnum.CPU_ATTN)
class Backend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return Attention


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        super(CPUWorker, self).__init__(
            *arguments, **options
        )  # CPUWorker binds memory by a compiled operator
        self.parallel_config.disable_custom_all_reduce = True
        compilation = self.vllm_config.compilation_config
        if compilation.mode == CompilationMode.DYNAMO_TRACE_ONCE:
            # vLLM's own piecewise compiler, as on a GPU. Its passes for Inductor need its compiled operators.
            compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "eager"
            compilation.splitting_ops, compilation.compile_sizes = None, []
            compilation.set_splitting_ops_for_v1(self.parallel_config.all2all_backend)
