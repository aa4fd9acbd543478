"""A language model with random weights that transformers can split, made with no download."""

import subprocess
import sys

_BUILD = """
import sys, torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer, GPTNeoXConfig, GPTNeoXForCausalLM
torch.manual_seed(0)
letters = sorted(ByteLevel.alphabet())
GPT2Tokenizer(vocab=dict(zip(letters, range(256))), merges=[]).save_pretrained(sys.argv[1])
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
config = GPTNeoXConfig(vocab_size=258, initializer_range=1.0, **sizes)
GPTNeoXForCausalLM(config).save_pretrained(sys.argv[1])
"""


def save_tiny_lm(folder):
    """In another process, so that this one does not import transformers."""
    subprocess.run([sys.executable, "-c", _BUILD, folder], check=True, timeout=100)
    return str(folder)
