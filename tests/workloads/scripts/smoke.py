"""Do these machines communicate at all? python smoke.py --backend GLOO --num-gpus 2"""

import argparse
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main(local_group):
    dist.barrier(local_group)
    print(torch.rand(()).item())


def worker(local_rank, function, backend, num_gpus, num_machines, machine_rank, dist_url):
    dist.init_process_group(
        backend=backend,
        init_method=dist_url,
        world_size=num_machines * num_gpus,
        rank=machine_rank * num_gpus + local_rank,
        timeout=timedelta(seconds=10),
    )
    dist.barrier()
    machines = [range(m * num_gpus, (m + 1) * num_gpus) for m in range(num_machines)]
    groups = [dist.new_group(list(ranks)) for ranks in machines]
    function(groups[machine_rank])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="NCCL")
    parser.add_argument("--num-gpus", type=int, default=1)
    parser.add_argument("--num-machines", type=int, default=1)
    parser.add_argument("--machine-rank", type=int, default=0)
    parser.add_argument("--dist-url", default="tcp://127.0.0.1:29514")
    args = parser.parse_args()
    print("CUDA", torch.version.cuda, "cuDNN", torch.backends.cudnn.version())
    print("NCCL", torch.cuda.nccl.version() if dist.is_nccl_available() else None)
    mp.spawn(worker, args=(main, *vars(args).values()), nprocs=args.num_gpus)
