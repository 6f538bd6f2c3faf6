"""Decoding in llama.cpp, with a Llama's weights in its 8-bit form, Q8_0."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf


def write_gguf(model: Any, path: Path) -> None:
    """Writes a GGUF file for timing only: it has no tokenizer, and the query and key weights are not permuted."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names, q8 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), gguf.GGMLQuantizationType.Q8_0
    for published, weight in model.named_parameters():
        name, values = str(names.get_name(published, try_suffixes=[".weight"])), weight.numpy()
        if values.ndim == 2:
            writer.add_tensor(name, gguf.quantize(values, q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def token_time(model: Any) -> float:
    """The decoding time without a prompt. Note that axtree's time does include a prompt."""
    with tempfile.TemporaryDirectory() as folder:
        path, threads = Path(folder) / "model.gguf", str(len(os.sched_getaffinity(0)))
        write_gguf(model, path)
        command = ["llama-bench", "-m", str(path), "-p", "0", "-n", "64", "-t", threads, "-o", "json"]
        return 1 / float(json.loads(subprocess.check_output(command))[0]["avg_ts"])
