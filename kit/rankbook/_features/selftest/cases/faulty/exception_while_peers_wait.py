# world_size: 3
# expect: error
# ranks: last
# cause: The last rank meets a label that is missing from the lookup table and raises before the all_reduce that the others have entered.
# plain torch: the last rank raises KeyError, and the others hang until the group timeout.

label_ids = {"oak": 0, "elm": 1}
shard = ["oak", "Elm"] if rank == world_size - 1 else ["oak", "elm"]
histogram = torch.zeros(2, device=device)
for label in shard:
    histogram[label_ids[label]] += 1  # here
dist.all_reduce(histogram)  # here
