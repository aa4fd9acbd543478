"""A language model split over two CPU ranks by transformers, on the backend "stateless".

It needs `transformers` and `accelerate`. The one argument is a model's name or folder, by default
pythia-160m. Only the import and the backend's name differ from the same program on Gloo.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, logging
from transformers.distributed import DistributedConfig

import stateless_pg.integrations.torch_distributed  # noqa: F401 - registers "stateless"
from stateless_pg.testing import get_open_port

MODEL = "EleutherAI/pythia-160m"
PROMPT = "The quickest way to share work between two computers is"
RANKS, NEW_TOKENS = 2, 32


def load(name: str, ranks: int) -> tuple[PreTrainedModel, torch.Tensor]:
    """Shards add up in another order, and in half precision that could change a token."""
    split = DistributedConfig(tp_size=ranks) if ranks > 1 else None
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, distributed_config=split
    )
    return model, AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids


def generate(model: PreTrainedModel, prompt: torch.Tensor) -> list[int]:
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
    )
    return output[0, prompt.shape[1] :].tolist()


def worker(rank: int, name: str, port: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("stateless", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    model, prompt = load(name, RANKS)
    held = sum(getattr(p, "to_local", p.detach)().numel() for p in model.parameters())
    torch.save((held, generate(model, prompt)), f"{folder}/{rank}")
    dist.destroy_process_group()


def main(name: str = MODEL) -> int:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or transformers would put the shards on a GPU
    with tempfile.TemporaryDirectory() as folder:
        given = name, get_open_port(), folder
        torch.multiprocessing.start_processes(worker, given, RANKS, start_method="fork")
        by_rank = [torch.load(f"{folder}/{rank}") for rank in range(RANKS)]

    model, prompt = load(name, 1)
    wanted = generate(model, prompt)
    print(f"one process: {PROMPT + AutoTokenizer.from_pretrained(name).decode(wanted)!r}")
    for rank, (held, tokens) in enumerate(by_rank):
        verdict = f"the same {len(tokens)} tokens" if tokens == wanted else f"others: {tokens}"
        print(f"rank {rank}, with {held / model.num_parameters():.0%} of the weights: {verdict}")
    return any(tokens != wanted for _, tokens in by_rank)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
