"""Values that the ONNX exporter and the decoder share."""

TOKEN_CAPACITY = 3072
"""The length of the KV cache, which holds the shared prefix and all running sequences. It bounds the memory."""
GRAPH_FILE = "decoder.onnx"

# The graph's input and output names are saved keys: converted models in the cache directory hold them.
TOKEN_IDS_INPUT = "tokens"
"""Shape (1, new_token_count)."""
POSITION_IDS_INPUT = "positions"
"""Each new token's position within its own sequence, prefix included. Shape (1, new_token_count)."""
ATTENTION_BIAS_INPUT = "bias"
"""The additive attention mask. Shape (1, 1, new_token_count, total_token_count)."""
LOGIT_INDICES_INPUT = "wanted"
"""The indices of the new tokens whose logits are computed. Shape (sequence_count,)."""
LAST_INDEX_INPUT = "last"
"""`total_token_count - 1`, which GroupQueryAttention calls `seqlens_k`. Shape (1,)."""
TOTAL_LENGTH_INPUT = "length"
"""`total_token_count`, as a scalar."""
KV_INPUT_PREFIX = "past"
KV_OUTPUT_PREFIX = "present"
