"""GPT-J-6B's shape without its download: the configuration, a made-up tokenizer and, if asked, random weights."""

import itertools
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPTJConfig, PreTrainedTokenizerFast

from tandem.models.families import GptJ


def write_shape(folder, **changes):
    """Each token is a space and four letters."""
    config = GPTJConfig(tie_word_embeddings=False, **changes)
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokenizer = Tokenizer(models.WordLevel(dict(zip(words, range(config.vocab_size), strict=False)), "Ġaaaa"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config.save_pretrained(folder)
    return config


def write_checkpoint(folder):
    """As the Hub's `float16` revision has it: one `.bin` of 12 GB, with the stale mask buffers."""
    config = write_shape(folder)
    noise = (0.02 * torch.randn(2**28)).half()
    tensors = {}
    for index, (name, shape) in enumerate(GptJ(config).shapes(config.vocab_size).items()):
        values = noise[index * 1009 :][: torch.Size(shape).numel()].clone().view(shape)
        tensors[name] = values + 1 if len(shape) == 1 and name.endswith("weight") else values
    for layer in range(config.n_layer):
        tensors[f"transformer.h.{layer}.attn.bias"] = torch.ones(1, 1, 2048, 2048, dtype=torch.bool).tril()
        tensors[f"transformer.h.{layer}.attn.masked_bias"] = torch.tensor(-1e9)
    torch.save(tensors, folder / "pytorch_model.bin")
