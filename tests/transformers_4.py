"""Run with Transformers 4.57 on the path: prints what it makes of the folders in a JSON request."""

import json
import sys

import transformers
from model_cases import CASES
from transformers_oracle import their_model, their_outputs

TEXTS = ["Hello, wörld!  It's 12.5 <sep>\n\nend", " a leading space"]
CHAT = [{"role": "user", "content": "Hi"}]


def tokenized(tokenizer):
    ids = tokenizer(TEXTS[0])["input_ids"]
    return {
        "inputs": [dict(tokenizer(*texts)) for texts in (TEXTS[:1], TEXTS[1:], TEXTS)],
        "text": tokenizer.decode(ids, skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_ids),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
    }


def outputs(name, folder):
    case = CASES[name]
    return their_outputs(their_model(folder, case.use), case.use, typed=case.typed).tolist()


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57.")
    models, tokenizers = json.loads(sys.argv[1])
    load = transformers.AutoTokenizer.from_pretrained
    answer = [
        {name: outputs(name, folder) for name, folder in models.items()},
        {name: tokenized(load(folder)) for name, folder in tokenizers.items()},
    ]
    print(json.dumps(answer))
