"""The model types that have built-in maps."""

from .subject import language_model_types

# A derived map may extend only these types, and a map in this list may extend only an earlier one. The last six are
# five components of vision-language models, which are also published separately, and a convolutional network.
PARENTS = [
    "gpt2",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "bert",
    "roberta",
    "xlm-roberta",
    "distilbert",
    "t5",
    "gemma3_text",
    "gemma3n_text",
    "gemma4_text",
    "ministral3",
    "glm4",
    "phi",
    "phi3",
    "olmo2",
    "olmo3",
    "granite",
    "smollm3",
    "cohere2",
    "starcoder2",
    "gpt_neox",
    "falcon",
    "opt",
    "bloom",
    "qwen3_moe",
    "qwen2_moe",
    "mixtral",
    "deepseek_v3",
    "gpt_oss",
    "glm4_moe",
    "llama4_text",
    "qwen3_5_text",
    "qwen3_next",
    "lfm2",
    "mamba2",
    "modernbert",
    "deberta-v2",
    "mpnet",
    "electra",
    "albert",
    "camembert",
    "bart",
    "marian",
    "mt5",
    "m2m_100",
    "whisper",
    "wav2vec2",
    "vit",
    "dinov2",
    "clip_text_model",
    "clip_vision_model",
    "siglip_text_model",
    "siglip_vision_model",
    "pixtral",
    "resnet",
]
WITH_IMAGES = ["qwen3_5", "qwen2_5_vl", "qwen3_vl", "gemma3", "llama4", "mistral3", "llava", "clip", "siglip"]
# The model types that CI proves.
MAIN = [*PARENTS[:-6], *WITH_IMAGES]


def all_types() -> list[str]:
    return list(dict.fromkeys([*PARENTS, *WITH_IMAGES, *language_model_types()]))
