"""Writes tiny checkpoints with the standard library alone, since the environment under test has nothing else."""

import json
import math
import struct


def write_safetensors(path, shapes):
    """Writes f32 tensors of these shapes. Each counts 0, 1, 2 and so on."""
    header, data = {}, b""
    for name, shape in shapes.items():
        values = struct.pack(f"<{math.prod(shape)}f", *range(math.prod(shape)))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_floats(path, name):
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    begin, end = json.loads(content[8:start])[name]["data_offsets"]
    return list(struct.unpack_from(f"<{(end - begin) // 4}f", content, start + begin))


def write_model(folder, config, shapes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", shapes)
    return folder


def write_lora(folder, module, inputs, outputs):
    """Writes an adapter of rank 1 and scale 1 for one linear layer."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    prefix = f"base_model.model.{module}"
    shapes = {f"{prefix}.lora_A.weight": [1, inputs], f"{prefix}.lora_B.weight": [outputs, 1]}
    write_safetensors(folder / "adapter_model.safetensors", shapes)
    return folder
