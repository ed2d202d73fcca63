"""A quantised MLP, sharded over the ranks by torch's own tensor parallelism.

torchrun --nproc-per-node 2 examples/tensor_parallel.py

With a GPU for each rank it uses those, and otherwise the CPU.
"""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gemmcore


@torch.no_grad()
def main() -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    layers = torch.nn.Linear(512, 512 * ranks), torch.nn.SiLU(), torch.nn.Linear(512 * ranks, 512)
    model = gemmcore.nn.convert(torch.nn.Sequential(*layers).to(device, torch.bfloat16), "mxfp4")
    x = torch.randn(4, 512).to(device, torch.bfloat16)
    whole = model(x)

    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    sharded = model(x)
    torch.testing.assert_close(sharded, whole, rtol=2**-7, atol=2**-9)
    if mesh.get_rank() == 0:
        print(f"{ranks} ranks on {device} agree with one. The last weight is {model[2].weight}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
