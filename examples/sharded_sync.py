"""A language model trains under FSDP2 on two CPU ranks, and feeds two tensor-parallel replicas.

Ranks 0 and 1 train. Ranks 2 and 3 hold DTensors. Ranks 4 and 5 hold fused weights that are cut by
hand, as an engine's are. Rank 5 is killed in the second push, and another process takes its place.

It needs `transformers`. The one argument is a Llama model's name or folder, by default SmolLM2's
smallest. Its KV heads are first averaged into one, so that a replica has more ranks than KV heads.
That spoils the model's answers, but here only the logits' agreement matters.
"""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoTokenizer, LlamaForCausalLM, logging
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from stateless_pg import PeerLostError, PyNcclCommunicator, RendezvousServer, StatelessProcessGroup
from stateless_pg.integrations.torch_distributed import BackendOptions
from stateless_pg.weights import Slice, recv_weights, recv_weights_into, send_weights

WORLD_SIZE, FUSED_RANKS, STEPS, TOLERANCE = 6, [4, 5], 3, 0.01
TEXTS = ["Each trainer rank sends the shard that it has.", "Each worker takes only what it needs."]


class FusedLayer(nn.Module):
    """Half of a decoder layer: this rank's query heads, the one KV head, and half of the MLP."""

    def __init__(self, layer: nn.Module, half: int) -> None:
        super().__init__()
        self.input_layernorm = layer.input_layernorm
        self.post_attention_layernorm = layer.post_attention_layernorm
        self.head = head = layer.self_attn.head_dim
        (queries, width), inner = layer.self_attn.q_proj.weight.shape, layer.mlp.intermediate_size
        own_queries = torch.arange(queries).view(-1, head).chunk(2)[half].flatten().tolist()
        own_inner = torch.arange(inner).chunk(2)[half].tolist()

        self.qkv = torch.zeros(len(own_queries) + 2 * head, width)
        self.out = torch.zeros(width, len(own_queries))
        self.gate_up = torch.zeros(2 * len(own_inner), width)
        self.down = torch.zeros(width, len(own_inner))
        q, k, v = self.qkv.split([len(own_queries), head, head])
        gate, up = self.gate_up.chunk(2)
        self.slices = {  # for each of the trainer's names: a view, the whole's shape, and where
            "self_attn.q_proj.weight": Slice(q, (queries, width), (own_queries[0], 0)),
            "self_attn.k_proj.weight": k,  # both ranks hold all of the KV head
            "self_attn.v_proj.weight": v,
            "self_attn.o_proj.weight": Slice(self.out, (width, queries), (0, own_queries[0])),
            "mlp.gate_proj.weight": Slice(gate, (inner, width), (own_inner[0], 0)),
            "mlp.up_proj.weight": Slice(up, (inner, width), (own_inner[0], 0)),
            "mlp.down_proj.weight": Slice(self.down, (width, inner), (0, own_inner[0])),
        }

    def forward(
        self, x: Tensor, position_embeddings: Any, pair: PyNcclCommunicator, **_: Any
    ) -> Tensor:
        heads = F.linear(self.input_layernorm(x), self.qkv).unflatten(-1, (-1, self.head))
        q, k, v = heads.transpose(1, 2).tensor_split([-2, -1], dim=1)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + pair.all_reduce(F.linear(mixed.transpose(1, 2).flatten(2), self.out))
        gate, up = F.linear(self.post_attention_layernorm(x), self.gate_up).chunk(2, dim=-1)
        return x + pair.all_reduce(F.linear(F.silu(gate) * up, self.down))


def cut_by_hand(model: LlamaForCausalLM, half: int) -> dict[str, Tensor | Slice]:
    layers, slices = model.model.layers, {}
    for number, layer in enumerate(layers):
        layers[number] = fused = FusedLayer(layer, half)
        slices |= {f"model.layers.{number}.{name}": one for name, one in fused.slices.items()}
    return model.state_dict() | slices


def cut_by_torch(model: LlamaForCausalLM, mesh: DeviceMesh) -> nn.Module:
    plan = {
        "model.layers.*.self_attn.?_proj": ColwiseParallel(output_layouts=Replicate()),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(),
        "model.layers.*.mlp.up_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def mesh_of_pair(address: str, rank: int) -> DeviceMesh:
    """Each pair is a torch job of its own."""
    pair = StatelessProcessGroup.join(address, f"pair {rank // 2}", 2, rank % 2)
    place = {"store": pair.store, "rank": pair.rank, "world_size": 2}
    dist.init_process_group("stateless", **place, pg_options=BackendOptions(group=pair))
    return init_device_mesh("cpu", (2,))


def connect(address: str, rank: int) -> PyNcclCommunicator:
    return PyNcclCommunicator(StatelessProcessGroup.join(address, "sync", WORLD_SIZE, rank), "cpu")


def trainer(rank: int, address: str, model: LlamaForCausalLM, tokens: list[Tensor]) -> None:
    mesh = mesh_of_pair(address, rank)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    comm = connect(address, rank)
    for step in range(1, STEPS + 1):
        loss = model(tokens[rank], labels=tokens[rank]).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        try:
            summary = send_weights(comm, model, version=step)
        except PeerLostError as error:  # on both trainer ranks, so they stay in step
            if rank == 0:
                print(f"step {step}: lost rank {error.ranks[0]} in mid-push", flush=True)
            comm = connect(address, rank)
            continue
        with torch.no_grad():
            own = model(tokens[0]).logits
        if reports := comm.group.gather_obj((summary.bytes, own), dst=0):
            moved = [round(nbytes / 1e6, 3) for nbytes, _ in reports]
            gap = torch.stack([logits - own for _, logits in reports[2:]]).abs().max()
            print(
                f"step {step}: loss {loss.item():.2f}; MB sent {moved[:2]}, "
                f"received {moved[2:]}; logits within {gap:.0e}",
                flush=True,
            )
            if not gap < TOLERANCE:  # shards add up in another order, so not bit for bit
                raise SystemExit("a worker's logits differ from the trainer's")


@torch.no_grad()
def worker(rank: int, address: str, model: LlamaForCausalLM, tokens: list[Tensor]) -> None:
    for parameter in model.parameters():
        parameter.zero_()  # so that all it knows comes from the trainer
    fused, version = rank in FUSED_RANKS, None
    if fused:
        target = cut_by_hand(model, rank % 2)
    else:
        target = cut_by_torch(model, mesh_of_pair(address, rank))
    while version != STEPS:
        comm = connect(address, rank)
        pair = PyNcclCommunicator(comm.group.subgroup(FUSED_RANKS), "cpu") if fused else None
        try:
            while version != STEPS:
                if (rank, version) == (5, 1):
                    die_in_mid_push(comm)
                summary = recv_weights_into(comm, target)
                logits, version = model(tokens[0], pair=pair).logits, summary.version
                comm.group.gather_obj((summary.bytes, logits), dst=0)
        except PeerLostError:
            version = None  # the weights are a mix of old and new: serve nothing until a push ends


def die_in_mid_push(comm: PyNcclCommunicator) -> None:
    for name, _ in recv_weights(comm):
        if "mlp" in name:
            os.kill(os.getpid(), signal.SIGKILL)


def load(name: str) -> tuple[LlamaForCausalLM, list[Tensor]]:
    logging.disable_progress_bar()
    model = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.num_key_value_heads, model.config.use_cache = 1, False
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.num_key_value_groups = model.config.num_attention_heads
        for linear in (attention.k_proj, attention.v_proj):
            heads = linear.weight.detach().unflatten(0, (-1, attention.head_dim))
            linear.weight = nn.Parameter(heads.mean(0))
    tokenizer = AutoTokenizer.from_pretrained(name)
    return model, [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> int:
    """Plays the cluster's scheduler: it starts the ranks, and replaces the one that is killed."""
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    loaded, running = load(name), {}
    with RendezvousServer() as server:

        def start(rank: int) -> None:
            job, given = trainer if rank < 2 else worker, (rank, server.address, *loaded)
            process = multiprocessing.get_context("fork").Process(
                None, job, args=given, daemon=True
            )
            process.start()
            running[process.sentinel] = rank, process

        for rank in range(WORLD_SIZE):
            start(rank)
        while running:
            rank, process = running.pop(multiprocessing.connection.wait(list(running))[0])
            process.join()
            if rank in FUSED_RANKS and process.exitcode == -signal.SIGKILL:
                start(rank)
            elif process.exitcode:
                return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
