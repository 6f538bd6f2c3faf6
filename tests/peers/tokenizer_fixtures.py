"""Writes the small tokenizers in tests/data/tokenizers. Run it from the repository's root."""

import json
import string
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

OUT = Path("tests/data/tokenizers")
WORDS = ["photo", "of", "the", "hello", "cat", "dog", "on", "beach", "at", "dusk", "user"]
SIGNS = list("<>[]_:,.!")


def write(folder, name, value, indent=2):
    (OUT / folder).mkdir(parents=True, exist_ok=True)
    (OUT / folder / name).write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def smollm2():
    """The part of SmolLM2's tokenizer that can take part in the golden texts, with its real ids."""
    golden = json.loads(Path("tests/data/golden/trigger.json").read_text(encoding="utf-8"))

    def fetch(name):
        return json.loads(Path(hf_hub_download(golden["meta"]["tokenizer"], name)).read_text(encoding="utf-8"))

    texts = [case["tokenized"]["text"] for case in golden["bind"]]
    texts += [text for case in golden["batch"] for text in case["texts"]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    corpus = "\n".join(as_bytes.pre_tokenize_str(text)[0][0] for text in texts)

    tokenizer = fetch("tokenizer.json")
    model, added = tokenizer["model"], {token["content"] for token in tokenizer["added_tokens"]}
    model["vocab"] = {token: index for token, index in model["vocab"].items() if token in corpus or token in added}
    model["merges"] = [merge for merge in model["merges"] if merge.replace(" ", "") in corpus]
    write("smollm2-excerpt", "tokenizer.json", tokenizer, indent=None)
    write("smollm2-excerpt", "tokenizer_config.json", fetch("tokenizer_config.json"), indent=None)


def save(folder, tokenizer, config):
    write(folder, "tokenizer.json", json.loads(tokenizer.to_str()), indent=None)
    write(folder, "tokenizer_config.json", config)


def wordpiece():
    """Like an uncased BERT's: the config lists no tokens, and the file asks for padding."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = special + WORDS + SIGNS + list(string.ascii_lowercase) + [f"##{c}" for c in string.ascii_lowercase]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    tokenizer.enable_padding(length=32)
    tokenizer.enable_truncation(4)
    save("wordpiece", tokenizer, {"pad_token": "[PAD]", "unk_token": "[UNK]"})


def bpe():
    """Like a Llama's: a mark before the text, and added tokens in every file that can list them."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *SIGNS, *string.ascii_lowercase]
    merges = list(dict.fromkeys((f"▁{word[:end]}", word[end]) for word in WORDS for end in range(len(word))))
    pieces += ["".join(merge) for merge in merges]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<turn>"])
    listed = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "additional_special_tokens": ["<turn>"]}
    template = "{{ bos_token }}{% for message in messages %}<turn>{{ message.content }}{{ eos_token }}{% endfor %}"
    save("bpe", tokenizer, {"added_tokens_decoder": listed, **special, "chat_template": template})
    write("bpe", "special_tokens_map.json", special)
    write("bpe", "added_tokens.json", {"<turn>": len(pieces)})


def unigram():
    """Like T5's."""
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [(piece, 0.0) for piece in special] + [(f"▁{word}", -1.0) for word in WORDS]
    pieces += [(piece, -5.0) for piece in ["▁", "ing", *string.ascii_lowercase]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(special)
    save("unigram", tokenizer, {"eos_token": "</s>", "pad_token": "<pad>"})


if __name__ == "__main__":
    smollm2()
    wordpiece()
    bpe()
    unigram()
