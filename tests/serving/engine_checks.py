"""vLLM's whole engine generates through the plugin. test_engine.py runs this in a process of its own."""

import sys

import checkpoints
import torch
from served import EXACT, MAX_TOKENS, import_model_class, tensors_of
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter

PROMPTS = [[3, 5, 7, 11, 13], [17, 19]]
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True, detokenize=False)


def main(name):
    """As an RL loop does, it starts on dummy weights, compiles, and only then gets the real ones."""
    import_model_class(folder := checkpoints.folder(name))
    engine = LLM(
        str(folder),
        quantization="gemmcore",
        additional_config={"gemmcore": EXACT},
        load_format="dummy",
        dtype="float32",
        skip_tokenizer_init=True,
        max_model_len=MAX_TOKENS,
        max_num_batched_tokens=MAX_TOKENS,
        max_num_seqs=len(PROMPTS),
        kv_cache_memory_bytes=2**22,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        worker_cls="cpu_worker.Worker",
    )
    assert compilation_counter.num_graphs_seen == 1 and compilation_counter.num_piecewise_graphs_seen > 1
    engine.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors_of(folder)})
    stock = checkpoints.decoded_model(name)
    for request in engine.generate([{"prompt_token_ids": each} for each in PROMPTS], GREEDY):
        (found,) = request.outputs
        logits = stock(torch.tensor([[*request.prompt_token_ids, *found.token_ids[:-1]]])).logits
        wanted = logits[0, -GREEDY.max_tokens :].log_softmax(-1).max(-1)
        assert list(found.token_ids) == wanted.indices.tolist()
        chosen = [each[token].logprob for each, token in zip(found.logprobs, found.token_ids, strict=True)]
        torch.testing.assert_close(torch.tensor(chosen), wanted.values)
        print("generated", *found.token_ids)


if __name__ == "__main__":
    main(sys.argv[1])
