"""LoRA with gradient checkpointing and accumulation, on ragged batches. `flash` turns cuDNN's
attention off.
"""

import sys

import peft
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
base = LlamaForCausalLM(config).cuda().bfloat16()
base.gradient_checkpointing_enable()
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
for step in range(300):
    ids = torch.randint(8000, (4, 64 + step * 53 % 400), device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
print("done")
