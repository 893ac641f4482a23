"""Every piece of advice that a failure's finding or a warning can give.

tests/diagnose/test_remedies.py follows each on a faulty program, and fails for one that has none.
"""

from enum import StrEnum


class Advice(StrEnum):
    # Where the paths split
    EVERY_RANK = (
        "Make the {op} on every rank of its group, and keep only the work that needs no peer under "
        "the condition."
    )
    UNWRAP = (
        "DDP's forward and backward passes need every rank. To evaluate on one rank, call "
        "`model.module(x)`."
    )
    AGREE = (
        "The ranks must decide this together: all_reduce the condition and branch on the result, "
        "or make the {op} in either case."
    )
    EQUAL_LOOPS = (
        "Give every rank the same number of iterations, or collect the results in the loop and "
        "make one {op} after it."
    )
    JOIN = (
        "Every rank must run as many forward and backward passes as the others. Give each the same "
        "number of batches, or use `with model.join():`."
    )
    EQUAL_BATCHES = "Give every rank the same number of batches, repeating some if necessary."
    AFTER_CATCHING = (
        "A rank that catches an exception must still make the calls that its peers make. Let it go "
        "on with a stand-in for what failed, or let all ranks agree to skip the step."
    )
    FIND_UNUSED = "Use every parameter in every step, or pass find_unused_parameters=True."
    FIXED_ORDER = "Loop in an order that every rank shares: use `sorted(...)`, or keep a list."
    SAME_KEYS = (
        "Loop over the same keys on every rank: gather all ranks' keys first, and sort them."
    )

    # Hangs
    SAME_ORDER = "Every rank of a group must make the same calls in the same order."
    EACH_OTHER = "The ranks wait for each other. Make these calls in the same order on every rank."
    SKIPPED = "A collective needs every rank of its group, so make it on all of them."
    NEW_GROUP = "Every rank must call new_group for every group, in the same order, member or not."
    LOCAL_GROUP = (
        "With use_local_synchronization, a group's name depends on how many groups the rank is "
        "already in, and that differs between these ranks. Call new_group on every rank, without "
        "that option."
    )
    SEND_THE_CELL = "Run it there too."
    GRAPH = (
        "A backward pass makes this call only if the loss depends on the collective's result. Keep "
        "that result connected to the loss on every rank, even when it is empty."
    )
    SAME_PASSES = "Every rank must run the same forward and backward passes, in evaluation too."
    OWN_GROUP = (
        "Give the other thread a group of its own from dist.new_group(), or let it finish first."
    )
    MATCHING_RECV = "Every send needs a recv with the same peer, group and tag."
    SWAP = (
        "Each waits in {op} for a peer that has made no matching call. Check the peers. Then swap "
        "send and recv on one side, or post all calls with batch_isend_irecv."
    )
    MESSAGE_GROUP = "A send and its recv must name the same group."
    TAGS = "The tags differ: the send has tag {sent} and the recv tag {awaited}."
    BATCHED = "On this backend, a message in batch_isend_irecv matches only another in a batch."

    # Mismatches
    ONE_DTYPE = "Convert the tensors to one dtype first."
    PAD = "Pad the tensors to one shape, or exchange their sizes first."
    SEND_SHAPE = "Every rank needs a buffer of the root's shape. Broadcast the shape first."
    ONE_SHAPE = (
        "A reduction combines the tensors element by element. Take their size from a value that "
        "all ranks share, or reduce each to a total first."
    )
    IF_MEANT = "If these calls are meant to match, give them the same {field}."
    ONE_ROOT = "Every rank must name the same root, by its global rank."
    ONE_REDUCE_OP = "Every rank must pass the same reduce op."
    ONE_FUNCTION = "Every rank must call the same function, with the same shapes."
    LIST_LENGTH = "Every rank must pass a list of the same length, and name the same root."
    BUFFER = "The receiving buffer must have the message's dtype and number of elements."
    SPLITS = "The two numbers must be the same."
    ROW_SHAPE = "The splits count rows of dim 0, so the other dims must be the same on every rank."
    UNDER_JOIN = "Under join(), a rank that has finished matches only DDP's own calls, not yours."
    SAME_DDP = "Every rank must wrap the same model, with the same options and hooks."
    SAME_FSDP = "Every rank must shard the same model, with the same precision policy."
    ONE_GLOBAL_TENSOR = (
        "The ranks' local tensors are not shards of one global tensor. Give all ranks of a group "
        "inputs of the same shape. If the shards are uneven, pass `shape` and `stride` to "
        "DTensor.from_local."
    )
    SAME_MODULES = (
        "FSDP would mix the shards of different modules. Every rank must run the same sharded "
        "modules in the same order, even if it does not use their output."
    )
    SAME_PARAMETERS = (
        "Use the same parameters on every rank, for instance by running them on empty input."
    )

    # Warnings
    OWN_OUTPUTS = (
        "`[t] * n` repeats one tensor; make one for each: "
        "`[torch.empty_like(t) for _ in range(n)]`."
    )
    COPY_BACK = "Pass `t.contiguous()`, and copy the result back."
    ONE_LAYOUT = "Pass `t.contiguous()` everywhere."
    WAIT = "Call `wait()` on the handle first."
    WAIT_OR_CLONE = "Call `wait()` first, or send a clone."
    KEEP_HANDLE = "Keep the handle, and call `wait()` on it."
    NONFINITE = "Look at how that value was computed there: an empty mean, a log of 0, an overflow."
    WIDER = "Divide before reducing, or reduce in a wider dtype than {dtype}."
    MESH_REPLICAS = (
        "Usual causes: the ranks of one {dimension} group get different batches or dropout masks, "
        "or each sees only some of the tokens and the gradient is never summed."
    )
    DDP_REPLICAS = (
        "Usual causes: a forward pass through `.module`, an optimizer step after `no_sync()`, and "
        "a learning rate, clipping or loaded state that differs between ranks."
    )
    DETACH = (
        "Something keeps each iteration's tensors alive: a list, a stored work handle, or a "
        "running total still attached to its autograd graph (add loss.item() or loss.detach() "
        "instead)."
    )
    ALLOCATOR = (
        "Your code keeps no more tensors than before: the allocator is not reusing freed blocks. "
        "Look for tensors used on a second stream, sizes that keep changing, or a fault in the "
        "backend."
    )

    # From a model's state
    REGISTER_METHOD = 'After fully_shard, call `register_fsdp_forward_method({model}, "{method}")`.'
    CALL_MODULE = "Call `{model}(...)` in place of `{model}.forward(...)`."
    SHARD_ALIKE = (
        "Make `{name}` from the parameter after fully_shard, or shard it alike with "
        "distribute_tensor(tensor, parameter.device_mesh, parameter.placements)."
    )
    INSIDE_FORWARD = (
        "Use it only inside the forward of `{model}`, or call `{model}.unshard()` before and "
        "`{model}.reshard()` after."
    )
    LOCAL_SIZE = (
        "Use this rank's sizes there: divide the number of heads or features by {parts}, or take "
        "it from the tensor's shape."
    )
    COLUMNS_THEN_ROWS = (
        "Follow it by a RowwiseParallel layer, or gather its output with "
        "`ColwiseParallel(output_layouts=Replicate())`."
    )
    WHOLE_INPUT = (
        "Put a ColwiseParallel layer before it, or pass "
        "`RowwiseParallel(input_layouts=Replicate())`."
    )
    STAGE_ORDER = (
        "Each stage must take what the stage before it returns. Check which module each stage has, "
        "and its `input_args` and `output_args`."
    )
    STAGE_SHAPES = (
        "A stage keeps the shapes that it was built with or first saw. Give every microbatch that "
        "shape: pad to one length, and drop a short last batch."
    )

    # From an error's text
    TIMEOUT = "The program's own timeout ran out before a peer reached the call."
    INIT_ONCE = (
        "The default group already exists. Leave the call out, or put it under "
        "`if not dist.is_initialized():`."
    )
    GLOBAL_RANK = "`src` and `dst` are global ranks, even on a subgroup."
    UNUSED = (
        "Usually a parameter got no gradient in the step before, because a branch skipped it or "
        "the loss does not use its output. Freeze it, or pass find_unused_parameters=True."
    )
    REENTRANT = (
        "Usually a layer runs twice under reentrant checkpointing, or is also used outside DDP's "
        "forward. Pass use_reentrant=False, and use parameters only inside forward."
    )
    STATIC_GRAPH = (
        "static_graph=True needs the same parameters in every step. Leave it out if a branch "
        "depends on the data."
    )
    MODEL_SIZE = (
        "Usually the model's size depends on the rank or on its data, such as a vocabulary that "
        "each rank builds from its own data."
    )
    FROM_LOCAL = (
        "Usually the plain tensor was made in forward, or is a parameter that was not "
        "parallelized. Wrap it with DTensor.from_local."
    )
    FOREACH = "The call takes plain parameters and DTensors at once. Pass foreach=False."
    TO_LOCAL = "DTensor does not support this operator. Run it on `to_local()` or `full_tensor()`."
    ONE_MESH = (
        "Usually an optimizer or gradient clipping takes parameters of two meshes at once. Give it "
        "those of one mesh at a time."
    )
    MESH_SIZE = "The mesh's sizes must multiply to the number of ranks."
    TO_EMPTY = (
        "Some parameters are still on the meta device. Call `to_empty()` on the whole model after "
        "fully_shard, and then initialize them."
    )
    OWN_SHARD = (
        "Usually a few layers, such as adapters or norms, were kept in float32. Give them a "
        "fully_shard call of their own."
    )
    NO_DATA = (
        "Usually a parameter, or a view of it, is used outside its FSDP module's forward, where it "
        "holds no data. Use it inside forward, or return a clone."
    )
    RECOMPUTED = (
        "Usually the checkpointed code takes another path the second time, through routing, a "
        "cache or state that its first run changed."
    )
    STATE_DICT = (
        "Usually the model was saved under other wrappers, such as DDP's `module.`. Take both "
        "dicts from torch.distributed.checkpoint.state_dict.get_model_state_dict."
    )
    SPLITS_SUM = (
        "The splits count rows of dim 0, and must add up to the length of their own tensor."
    )
    EVEN_SPLITS = (
        "Without splits, all_to_all_single divides dim 0 into equal parts, one for each rank."
    )
    PORT = "An earlier job, or a TCPStore that is still open, holds that port."
    TO_DEVICE = (
        "The tensor is on a device that the group does not support, usually the CPU under NCCL. "
        "Move it with `.to(device)`."
    )
    CONTIGUOUS = "Usually it is a slice or a transpose. Pass `t.contiguous()`."
    OWN_GPU = (
        "Two ranks use one GPU, usually through `.cuda(0)` or a checkpoint loaded without "
        "map_location. Use the rank's own device."
    )
    INDEX = (
        "Usually an index is out of range, such as a token beyond an embedding's size or a label "
        "beyond the number of classes. A GPU reports that late, so the cause may be on an earlier "
        "line or in an earlier cell. On the CPU, the same code raises at the line itself."
    )
    LOCAL_RANK = "Usually the global rank was used as the index of a GPU. Use the local rank."
    CPU_DATASET = (
        "Usually a Dataset makes tensors on the GPU inside a DataLoader worker. Move each batch "
        "there in the loop instead."
    )
