"""GPT-2 under the transformers Trainer, bf16, ragged batches. `flash` turns cuDNN's attention off;
`leak` keeps the logits.
"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, index):
        return torch.randint(5000, (32 + index * 37 % 300,))


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids}


class Logging(Trainer):
    seen = []  # noqa: RUF012

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        if "leak" in sys.argv and model.training:
            self.seen.append(outputs.logits)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


torch.backends.cuda.enable_cudnn_sdp("flash" not in sys.argv)
model = GPT2LMHeadModel(GPT2Config(n_layer=6, vocab_size=5000))
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    num_train_epochs=3,
    per_device_train_batch_size=8,
    bf16=True,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to=[],
    disable_tqdm=True,
    remove_unused_columns=False,
    prediction_loss_only=True,
)
Logging(model, arguments, collate, Texts(), Texts()).train()
