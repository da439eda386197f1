"""Generation with prompts of many lengths. `flash` turns cuDNN's attention off; `leak` keeps each
request's KV cache.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.backends.cuda.enable_cudnn_sdp("flash" not in sys.argv)
config = LlamaConfig(
    hidden_size=512,
    intermediate_size=1024,
    num_hidden_layers=4,
    num_attention_heads=8,
    vocab_size=8000,
)
model = LlamaForCausalLM(config).cuda().bfloat16().eval()
sessions = {}


def answer(session, prompt):
    result = model.generate(
        prompt, max_new_tokens=6, do_sample=False, return_dict_in_generate=True, pad_token_id=0
    )
    if "leak" in sys.argv:
        sessions[session] = result.past_key_values
    return result.sequences.tolist()


for request in range(120):
    answer(f"user-{request}", torch.randint(3, 8000, (1, 20 + request * 53 % 400), device="cuda"))
print("done")
