# world_size: 3
# expect: error
# ranks: last
# replaced: last
# says: assert|index
# not on cpu: A CPU has no device-side asserts.
# not on xccl, hccl: Only CUDA's device-side asserts are covered.
# cause: The last rank looks up token 10 in a table of 10 rows. The kernel's assert surfaces at any later call, and every call on that device fails from then on.

table = torch.nn.Embedding(10, 4).to(device)
tokens = torch.tensor([1, 2, 10 if rank == world_size - 1 else 3], device=device)
total = table(tokens).detach().sum()  # here
dist.all_reduce(total)  # here
print(rank, total.item())  # here
