"""A trainer that pushes a language model's weights to two workers after every optimiser step.

Half way, a worker is killed. Another takes its place, and the next push brings it up to date.
It needs `transformers`. The one argument is a model's name or folder; the default is distilgpt2.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, logging

from stateless_pg import PeerLostError, PyNcclCommunicator, RendezvousServer, StatelessProcessGroup
from stateless_pg.weights import recv_weights_into, send_weights

WORLD_SIZE, STEPS, KILL_AFTER = 3, 4, 2
TEXT = "The trainer takes a step, and every worker answers with the new weights."


def load(name: str) -> tuple[PreTrainedModel, torch.Tensor]:
    torch.set_num_threads(1)  # the same arithmetic on every rank, so that logits match bit for bit
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name), tokens


def connect(address: str, rank: int) -> PyNcclCommunicator:
    return PyNcclCommunicator(StatelessProcessGroup.join(address, "sync", WORLD_SIZE, rank), "cpu")


@torch.no_grad()
def logits(model: PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    return model.eval()(tokens).logits


def trainer(rank: int, address: str, name: str) -> None:
    model, tokens = load(name)
    torch.manual_seed(0)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    comm = connect(address, rank)
    for step in range(1, STEPS + 1):
        scores = model.train()(tokens).logits
        loss = torch.nn.functional.cross_entropy(scores[0, :-1], tokens[0, 1:])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        try:
            summary = send_weights(comm, model, version=step)
        except PeerLostError as error:
            print(f"step {step}: lost worker {error.ranks[0]}; waiting for another", flush=True)
            comm = connect(address, rank)
            summary = send_weights(comm, model, version=step)
        own = logits(model, tokens)
        pids, before, after = zip(*comm.group.gather_obj(None, dst=0)[1:], strict=True)
        gaps = [[round((one - own).abs().max().item(), 3) for one in s] for s in (before, after)]
        print(
            f"step {step}: loss {loss.item():.2f}; pushed {summary.tensors} tensors, "
            f"{summary.bytes / 1e6:.0f} MB, in {summary.seconds * 1e3:.0f} ms; "
            f"logits off by {gaps[0]}, then by {gaps[1]}",
            flush=True,
        )
        if not all(torch.equal(one, own) for one in after):
            raise SystemExit("a worker's logits differ from the trainer's")
        if step == KILL_AFTER:
            os.kill(pids[-1], signal.SIGKILL)


def worker(rank: int, address: str, name: str) -> None:
    model, tokens = load(name)
    comm, version = connect(address, rank), None
    while version != STEPS:
        try:
            before = logits(model, tokens)
            version = recv_weights_into(comm, model).version
            comm.group.gather_obj((os.getpid(), before, logits(model, tokens)), dst=0)
        except PeerLostError:
            # A push that was cut short leaves a mix of weights: serve nothing until the next.
            comm = connect(address, rank)


def main(name: str = "distilbert/distilgpt2") -> int:
    """Plays the cluster's scheduler: it starts the ranks, and replaces a worker that is killed."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with RendezvousServer() as server:
        running = {}

        def start(rank: int) -> None:
            job = worker if rank else trainer
            process = multiprocessing.Process(
                target=job, args=(rank, server.address, name), daemon=True
            )
            process.start()
            running[process.sentinel] = rank, process

        for rank in range(WORLD_SIZE):
            start(rank)
        while running:
            rank, process = running.pop(multiprocessing.connection.wait(list(running))[0])
            process.join()
            if rank and process.exitcode == -signal.SIGKILL:
                start(rank)
            elif process.exitcode:
                return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
