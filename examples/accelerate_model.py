"""python examples/accelerate_model.py [NAME_OR_FOLDER]

Speeds up a Hugging Face language model's pass over a prompt, on a GPU if there is one, and prints
what was swapped and why. It downloads SmolLM2-135M unless you name another model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline

PROMPT = (
    "A matrix multiply takes two tables of numbers and makes a third. Most of the time that a "
    "language model spends on a prompt goes into them, because"
)


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)

    print(pipeline.accelerate(model, **prompt, logits_to_keep=1))

    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    print(f"\n{tokenizer.decode(tokens[0])}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
