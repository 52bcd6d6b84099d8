"""python examples/accelerate_model.py [NAME_OR_FOLDER]

Accelerates the decoding of a Hugging Face language model, on a GPU if there is one, and prints what
was swapped and why. It downloads SmolLM2-135M unless you name another model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("A matrix multiply is", return_tensors="pt").to(device)

    # Decoding feeds the layers one token at a time.
    print(pipeline.accelerate(model, prompt.input_ids[:, -1:]))

    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    print(f"\n{tokenizer.decode(tokens[0])}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
