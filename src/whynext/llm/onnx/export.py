"""Exports a Llama-style checkpoint as an ONNX graph with int8 weights, holding one tensor in memory at a time.

onnxruntime-genai's builder is similar, but its memory peaks at 13 GB on a 1.7B model, and its graph cannot run many
sequences over one copy of their shared prefix.
"""

import os
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open
from transformers import AutoConfig, AutoModel

from whynext.llm import quantization
from whynext.llm.onnx import constants

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_WEIGHTS_FILE = "weights.bin"
_INPUT_SCALE = torch.tensor(1 / quantization.MAX_QUANTIZED_INPUT)
_INPUT_ZERO_POINT = torch.tensor(quantization.ZERO_POINT, dtype=torch.uint8)
_ALIGNMENT_BYTES = 65536  # Tensors with this alignment can be memory-mapped on every operating system.
_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPSET_VERSION = 1
_OPSET_VERSION = 21
_IR_VERSION = 10
_INPUT_DTYPES = {
    constants.TOKEN_IDS_INPUT: TensorProto.INT64,
    constants.POSITION_IDS_INPUT: TensorProto.INT64,
    constants.ATTENTION_BIAS_INPUT: TensorProto.FLOAT,
    constants.LOGIT_INDICES_INPUT: TensorProto.INT64,
    constants.LAST_INDEX_INPUT: TensorProto.INT32,
    constants.TOTAL_LENGTH_INPUT: TensorProto.INT32,
}


class _GraphBuilder:
    """Builds the decoder's graph node by node.

    ONNX identifies a value by its name, so the `_add_` methods take and return names. `inputs` and `hidden` name
    values of shape (1, token_count, feature_count), and `module_name` is a module's path in the checkpoint.
    """

    def __init__(self, checkpoint_directory: Path, weights_file: BinaryIO) -> None:
        config = AutoConfig.from_pretrained(checkpoint_directory, trust_remote_code=False)
        if (
            config.model_type not in MODEL_TYPES
            or config.hidden_act != "silu"
            or hasattr(config, "quantization_config")
        ):
            raise ValueError(f"its type is {config.model_type}, and only unquantised {', '.join(MODEL_TYPES)} are read")
        self._config = config
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._tensor_paths = {
            tensor_name: path
            for path in checkpoint_directory.glob("model*.safetensors")
            for tensor_name in safe_open(path, "pt").keys()  # noqa: SIM118
        }
        self._weights_file = weights_file
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._quantized_inputs: dict[str, tuple[str, str]] = {}

    def build_model(self) -> onnx.ModelProto:
        """Return the model. Its outputs are the logits and then the KV cache's tensors."""
        logits = self._add_decoder()

        kv_tensor_count = 2 * self._config.num_hidden_layers
        kv_shape = [1, self._config.num_key_value_heads, constants.TOKEN_CAPACITY, self._head_dim]
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in _INPUT_DTYPES.items()]
        outputs = [helper.make_tensor_value_info(logits, TensorProto.FLOAT, None)]
        for index in range(kv_tensor_count):
            input_name = f"{constants.KV_INPUT_PREFIX}{index}"
            output_name = f"{constants.KV_OUTPUT_PREFIX}{index}"
            inputs.append(helper.make_tensor_value_info(input_name, TensorProto.FLOAT, kv_shape))
            outputs.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None))

        graph = helper.make_graph(self._nodes, "decoder", inputs, outputs, self._initializers)
        opsets = [helper.make_opsetid("", _OPSET_VERSION), helper.make_opsetid(_CONTRIB_DOMAIN, _CONTRIB_OPSET_VERSION)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _add_decoder(self) -> str:
        """Add everything from the token IDs to the logits."""
        rotary_tables = self._add_rotary_tables()
        embeddings = self._add_node(
            "Gather", self._read_tensor("model.embed_tokens.weight").half(), constants.TOKEN_IDS_INPUT
        )
        hidden = self._add_node("Cast", embeddings, to=TensorProto.FLOAT)
        for layer_index in range(self._config.num_hidden_layers):
            hidden = self._add_attention_block(hidden, layer_index, rotary_tables)
            hidden = self._add_mlp_block(hidden, layer_index)
        hidden = self._add_node("Gather", hidden, constants.LOGIT_INDICES_INPUT, axis=1)
        hidden = self._add_rms_norm(hidden, "model.norm")
        has_tied_embeddings = "lm_head.weight" not in self._tensor_paths
        return self._add_linear(hidden, "model.embed_tokens" if has_tied_embeddings else "lm_head")

    def _add_rotary_tables(self) -> list[str]:
        """Add the RoPE cosine and sine tables, each of shape (TOKEN_CAPACITY, head_dim // 2).

        transformers computes them, since it implements each model's RoPE scaling.
        """
        with torch.device("meta"):
            rotary_class = type(AutoModel.from_config(self._config, trust_remote_code=False).rotary_emb)
        positions = torch.arange(constants.TOKEN_CAPACITY)[None]
        tables = rotary_class(self._config)(torch.zeros(1), positions)
        return [self._add_initializer(table[0, :, : self._head_dim // 2]) for table in tables]

    def _add_attention_block(self, hidden: str, layer_index: int, rotary_tables: list[str]) -> str:
        """Add pre-norm grouped-query self-attention, with its residual connection."""
        layer_name = f"model.layers.{layer_index}"
        normalized = self._add_rms_norm(hidden, f"{layer_name}.input_layernorm")
        projections = [self._add_head_projection(normalized, f"{layer_name}.self_attn.{letter}") for letter in "qkv"]
        kv_indices = (2 * layer_index, 2 * layer_index + 1)
        # SmolLM3 omits RoPE in some layers. Despite its name, `no_rope_layers` is 1 for a layer that uses RoPE.
        uses_rope = self._config.no_rope_layers[layer_index] if self._config.model_type == "smollm3" else 1
        attention = self._add_node(
            "GroupQueryAttention",
            *projections,
            *(f"{constants.KV_INPUT_PREFIX}{index}" for index in kv_indices),
            constants.LAST_INDEX_INPUT,
            constants.TOTAL_LENGTH_INPUT,
            *rotary_tables,
            constants.POSITION_IDS_INPUT,
            constants.ATTENTION_BIAS_INPUT,
            extra_outputs=tuple(f"{constants.KV_OUTPUT_PREFIX}{index}" for index in kv_indices),
            domain=_CONTRIB_DOMAIN,
            num_heads=self._config.num_attention_heads,
            kv_num_heads=self._config.num_key_value_heads,
            do_rotary=uses_rope,
        )
        output = self._add_linear(attention, f"{layer_name}.self_attn.o_proj")
        return self._add_node("Add", hidden, output)

    def _add_mlp_block(self, hidden: str, layer_index: int) -> str:
        """Add a pre-norm SwiGLU feed-forward network, with its residual connection."""
        layer_name = f"model.layers.{layer_index}"
        normalized = self._add_rms_norm(hidden, f"{layer_name}.post_attention_layernorm")
        gate_projection = self._add_linear(normalized, f"{layer_name}.mlp.gate_proj")
        gate = self._add_node("QuickGelu", gate_projection, domain=_CONTRIB_DOMAIN, alpha=1.0)  # Equals SiLU.
        up_projection = self._add_linear(normalized, f"{layer_name}.mlp.up_proj")
        gated = self._add_node("Mul", gate, up_projection)
        output = self._add_linear(gated, f"{layer_name}.mlp.down_proj")
        return self._add_node("Add", hidden, output)

    def _add_head_projection(self, inputs: str, module_prefix: str) -> str:
        """Add the query, key or value projection, and a per-head RMSNorm if the checkpoint has one (Qwen3)."""
        projection = self._add_linear(inputs, f"{module_prefix}_proj")
        if f"{module_prefix}_norm.weight" not in self._tensor_paths:
            return projection
        heads = self._add_node("Reshape", projection, torch.tensor([0, 0, -1, self._head_dim]))
        normalized = self._add_rms_norm(heads, f"{module_prefix}_norm")
        return self._add_node("Reshape", normalized, torch.tensor([0, 0, -1]))

    def _add_rms_norm(self, inputs: str, module_name: str) -> str:
        weight = self._read_tensor(f"{module_name}.weight")
        epsilon = self._config.rms_norm_eps
        return self._add_node("SimplifiedLayerNormalization", inputs, weight, axis=-1, epsilon=epsilon)

    def _add_linear(self, inputs: str, module_name: str) -> str:
        weight_codes, weight_scales = quantization.quantize_weight(self._read_tensor(f"{module_name}.weight"))
        input_codes, row_scales = self._add_input_quantization(inputs, weight_codes.shape[1])
        product = self._add_node(
            "MatMulIntegerToFloat",
            input_codes,
            weight_codes.T.contiguous(),
            _INPUT_SCALE,
            weight_scales,
            _INPUT_ZERO_POINT,
            domain=_CONTRIB_DOMAIN,
        )
        output = self._add_node("Mul", product, row_scales)
        if f"{module_name}.bias" not in self._tensor_paths:
            return output
        return self._add_node("Add", output, self._read_tensor(f"{module_name}.bias"))

    def _add_input_quantization(self, inputs: str, column_count: int) -> tuple[str, str]:
        """Return the rotated rows' uint8 codes and each row's scale, as in `whynext.llm.quantization`.

        Linear layers with the same `inputs` share these nodes.
        """
        if inputs not in self._quantized_inputs:
            rotation = quantization.build_rotation(column_count)
            blocks = self._add_node("Reshape", inputs, torch.tensor([-1, len(rotation)]))
            rotated_blocks = self._add_node("MatMul", blocks, rotation)
            rotated_rows = self._add_node("Reshape", rotated_blocks, torch.tensor([1, -1, column_count]))
            absolute_values = self._add_node("Abs", rotated_rows)
            magnitudes = self._add_node("ReduceMax", absolute_values, torch.tensor([-1]))
            scales = self._add_node("Add", magnitudes, torch.tensor(quantization.MIN_ROW_MAGNITUDE))
            scaled_rows = self._add_node("Div", rotated_rows, scales)
            codes = self._add_node("QuantizeLinear", scaled_rows, _INPUT_SCALE, _INPUT_ZERO_POINT)
            self._quantized_inputs[inputs] = codes, scales
        return self._quantized_inputs[inputs]

    def _add_node(
        self, op_type: str, *inputs: str | torch.Tensor, extra_outputs: tuple[str, ...] = (), **attributes: Any
    ) -> str:
        """Add an operator, and return its first output's name. A tensor among `inputs` becomes an initializer."""
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output_name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, input_names, [output_name, *extra_outputs], **attributes))
        return output_name

    def _add_initializer(self, values: torch.Tensor) -> str:
        """Add a constant tensor. A large one is written to the weights file at once, as external data."""
        tensor = numpy_helper.from_array(values.numpy(), f"constant{len(self._initializers)}")
        if values.nbytes > _ALIGNMENT_BYTES:
            padding = -self._weights_file.tell() % _ALIGNMENT_BYTES
            offset = self._weights_file.seek(padding, os.SEEK_CUR)
            self._weights_file.write(tensor.raw_data)
            tensor = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": _WEIGHTS_FILE, "offset": offset, "length": values.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
        self._initializers.append(tensor)
        return tensor.name

    def _read_tensor(self, tensor_name: str) -> torch.Tensor:
        # The file is reopened for each tensor, since an open one keeps every page that was read in memory.
        with safe_open(self._tensor_paths[tensor_name], "pt") as file:
            return file.get_tensor(tensor_name).to(torch.float32, copy=True)


def export_onnx_graph(checkpoint_directory: Path, output_directory: Path) -> None:
    """Write the graph and its external weights into `output_directory`, which must exist.

    Raises:
        ValueError: The checkpoint is quantized, or its architecture is not supported.
    """
    with (output_directory / _WEIGHTS_FILE).open("wb") as weights_file:
        model = _GraphBuilder(checkpoint_directory, weights_file).build_model()
        onnx.save(model, output_directory / constants.GRAPH_FILE)
