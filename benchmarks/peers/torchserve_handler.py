"""The peer under TorchServe: transformers in float32, one request at a time."""

import functools

import torch
import transformers


@functools.cache
def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.inference_mode()
def handle(requests, context):
    model = load(context.manifest["model"]["description"])
    if requests is None:
        return None
    [body] = (request["body"] for request in requests)
    ids = torch.tensor([body["text"]])
    samples = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        pad_token_id=model.config.eos_token_id,
        max_new_tokens=body["length"],
        num_return_sequences=body["num_samples"],
        do_sample=True,
        top_k=50,
        top_p=0.95,
        no_repeat_ngram_size=2,
    )
    return [samples.tolist()]
