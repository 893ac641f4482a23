model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
