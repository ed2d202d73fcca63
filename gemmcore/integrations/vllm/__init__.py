"""`vllm serve MODEL --quantization gemmcore`. The entry point is the top-level module `gemmcore_vllm`.

config.py       chooses each layer's method: gemmcore's, or else vLLM's own; start here
options.py      what `--additional-config` may say
sources.py      how the checkpoint stores each module, under vLLM's names
arrivals.py     receives a checkpoint's tensors from vLLM's loaders
held.py         the prepared weights, at addresses that outlive a reload
linear.py       the methods for linear layers
experts.py      the call of routed experts, and the method for dense ones; quantized_experts.py has the others
activations.py  vLLM's activations of experts, as gemmcore's functions
startup.py      warms the kernels up, and logs which they are

Dense weights are vLLM's own parameters. A quantised module is read whole by the readers of
`gemmcore._weights.checkpoints` as soon as its tensors have arrived, and then cut for this rank.
"""
