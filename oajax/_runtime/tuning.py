"""The numbers that plans are tuned by."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults were measured on Hopper, and no other architecture has values of its own yet.

    None is read from the card, because they decide the order of sums. Tests pass small ones, so that small inputs get
    the plans of large ones.
    """

    sms: int = 132
    resident_warps: int = 1024  # of a portable kernel: a few for each scheduler
    # An H100's L2 is two halves of 25 MB that copy each other, and the tiles that blocks own pass through it too.
    l2_wave_bytes: int = 16 << 20

    # Attention. Up to `small_call_rows`, the time is that of one block's few steps.
    small_call_rows: int = 4096
    # With fewer rows or keys in a head, or fewer products in q kᵀ, float16 copies of float32 cost more than they save.
    narrowed_tokens: int = 512
    narrowed_products: int = 1 << 29
    long_stream_keys: int = 1 << 19  # over all warps of the portable kernel, which then fills the GPU
    hopper_split_keys: int = 4096  # the most that one block takes where other SMs would wait for it
    # Of the caches that ordered items may read. Up to here, tickets gain less than it costs to clear their counter.
    dealt_bytes: int = 512 << 20
    shortest_document: int = 256  # that gets tiles of its own, of which the last is partly empty
    split_kv_bytes: int = 32 << 20  # of scratch
    # With more key heads in the batch, or fewer keys, one block for each head is as fast as two passes.
    two_pass_heads: int = 64
    two_pass_keys: int = 1024
    two_pass_bytes: int = 64 << 20  # of scratch
    partial_gradient_bytes: int = 64 << 20  # of scratch, for dq or for dk and dv
    # Key tiles in a wave of chains: about two for each SM under a causal mask, so that a tile starts well after its
    # predecessor. Equal tiles fall into step by themselves, and half as many keep more of their rows in L2.
    wave_key_tiles: int = 256

    # GEMMs. With fewer rows in a split, writing and adding the partials takes longer than computing them.
    split_k_rows: int = 512
    raster_row_tiles: int = 16  # A wave of 16 x 8 tiles is square, and so reads the least from memory.
    aligned_copy_size: int = 512  # If all sides are this long, a copy for TMA costs less than Hopper's kernel saves.

    # With fewer rows on a float32 matrix or cache, a copy in bfloat16 costs more than its faster products save. This
    # is an estimate, from the copy's 6 bytes for each value.
    rounding_rows: int = 128

    # With this many rows on an eight-bit matrix, a dequantized copy costs less than widening it for each tile of rows.
    dequantizing_rows: int = 256
    dequantized_bytes: int = 2 << 30  # the most that such a copy may take

    norm_sum_rows: int = 2048  # With fewer, the partials of a norm's weight gradient are as large as its rows.

    scan_blocks: int = 128  # Mamba-3 splits a sequence until there are this many blocks that each fill an SM.
    scan_split_tokens: int = 256  # the fewest of a split

    # The output head. Each chunk reads and writes the weight's whole gradient, which about 1,000 tokens hide.
    head_logit_bytes: int = 1 << 30
    head_chunk_tokens: tuple[int, int] = (1024, 4096)  # the fewest and the most
