"""Every private name of torch, ipykernel and pyzmq that rankbook uses, and every patch.

The names here are for the notebook's process, which does not import torch.
"""

# Optimizers, DDP and torch.compile import it on first use, which takes seconds.
DYNAMO = "torch._dynamo"
# The attribute in which a state dict says which version of each module saved it.
STATE_VERSIONS = "_metadata"
