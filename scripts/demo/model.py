"""Kimi K3's equations at a very small size, over a table of weights with the checkpoint's names."""

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from chat import CONTROLS, ORDINARY
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention, silu

LAYERS, MLA_LAYERS, RESIDUAL_BLOCK = 6, (1, 3, 5), 3
HIDDEN, DENSE, VOCABULARY = 256, 384, ORDINARY + CONTROLS
HEADS, HEAD, TAPS, GATE_BOUND = 4, 32, 4, -5.0
Q_RANK, LATENT, SHARED_KEY = 96, 64, 16
EXPERTS, CHOSEN, EXPERT_LATENT, EXPERT_INNER, SHARED_EXPERTS = 32, 16, 96, 64, 2
EPSILON, LATENT_EPSILON, GATE_BETA, UP_BETA = 1e-5, 1e-6, 4.0, 25.0
# KDA runs in chunks of so many positions. Their decay, at least exp(-5 × 16), stays within an f32.
CHUNK = 16
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

Weights = dict[str, Tensor]


def initial_weights() -> Weights:
    """An expert matrix holds all of its layer's experts."""
    weights: Weights = {}

    def add(prefix: str, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            value = torch.randn(shape) / math.sqrt(shape[-1])
            value = value * 0.3 if name.endswith(("o_proj", "mlp.down_proj")) else value
            value = value * 0 if name.endswith("res_proj") else value
            weights[f"{prefix}{name}.weight"] = torch.ones(shape) if len(shape) == 1 else value

    def mlp(name: str, inner: int) -> dict[str, tuple[int, ...]]:
        wide = {f"{name}.{part}_proj": (inner, HIDDEN) for part in ("gate", "up")}
        return {**wide, f"{name}.down_proj": (HIDDEN, inner)}

    def mixer(name: str, norm: str) -> dict[str, tuple[int, ...]]:
        return {f"{name}_norm": (HIDDEN,), f"{name}_proj": (1, HIDDEN), norm: (HIDDEN,)}

    channels = HEADS * HEAD
    add("", {"lm_head": (VOCABULARY, HIDDEN), "model.embed_tokens": (VOCABULARY, HIDDEN)})
    weights["model.embed_tokens.weight"] *= math.sqrt(HIDDEN) / 2
    add("model.", mixer("output_attn_res", "norm"))
    for number in range(LAYERS):
        layer = f"model.layers.{number}."
        attention, moe = f"{layer}self_attn.", f"{layer}block_sparse_moe."
        add(layer, mixer("self_attention_res", "input_layernorm"))
        add(layer, mixer("mlp_res", "post_attention_layernorm"))
        add(attention, {"g_proj": (channels, HIDDEN), "o_proj": (HIDDEN, channels)})
        if number in MLA_LAYERS:
            add(attention, {"q_a_proj": (Q_RANK, HIDDEN), "q_a_layernorm": (Q_RANK,)})
            add(attention, {"q_b_proj": (HEADS * (HEAD + SHARED_KEY), Q_RANK)})
            add(attention, {"kv_a_proj_with_mqa": (LATENT + SHARED_KEY, HIDDEN)})
            add(attention, {"kv_a_layernorm": (LATENT,), "kv_b_proj": (2 * channels, LATENT)})
        else:
            add(attention, {f"{part}_proj": (channels, HIDDEN) for part in "qkv"})
            add(attention, {f"{part}_conv1d": (channels, 1, TAPS) for part in "qkv"})
            add(attention, {"f_a_proj": (HEAD, HIDDEN), "f_b_proj": (channels, HEAD)})
            add(attention, {"b_proj": (HEADS, HIDDEN), "o_norm": (HEAD,)})
            weights[f"{attention}A_log"] = torch.zeros(HEAD)
            weights[f"{attention}dt_bias"] = torch.rand(channels) * 6 - 7.5
        if number == 0:
            add(layer, mlp("mlp", DENSE))
            continue
        add(moe, {"gate": (EXPERTS, HIDDEN), "routed_expert_norm": (EXPERT_LATENT,)})
        add(moe, {"routed_expert_down_proj": (EXPERT_LATENT, HIDDEN)})
        add(moe, {"routed_expert_up_proj": (HIDDEN, EXPERT_LATENT)})
        add(moe, mlp("shared_experts", SHARED_EXPERTS * EXPERT_INNER))
        add(
            moe,
            {f"experts.{name}": (EXPERTS, EXPERT_INNER, EXPERT_LATENT) for name in ("w1", "w3")},
        )
        add(moe, {"experts.w2": (EXPERTS, EXPERT_LATENT, EXPERT_INNER)})
        weights[f"{moe}routed_expert_up_proj.weight"] *= 0.2
        weights[f"{moe}gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    return weights


def to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks of 32 signed E2M1 values, and each block's exponent."""
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = torch.log2(blocks.abs().amax(-1, keepdim=True).clamp(min=1e-20) / 7).ceil()
    scaled = (blocks / torch.exp2(exponents)).clamp(-6, 6)
    step = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    return (scaled / step).round() * step, exponents


def rounded(weight: Tensor) -> Tensor:
    """As it will be stored, with the gradient of the weight itself."""
    values, exponents = to_mxfp4(weight.detach())
    return (values * torch.exp2(exponents)).flatten(-2) + (weight - weight.detach())


def norm(x: Tensor, weight: Tensor, epsilon: float = EPSILON) -> Tensor:
    x = x.float()
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


def situ(gate: Tensor, up: Tensor) -> Tensor:
    return GATE_BETA * (gate / GATE_BETA).tanh() * gate.sigmoid() * UP_BETA * (up / UP_BETA).tanh()


def mix(parts: list[Tensor], scale: Tensor, projection: Tensor, weight: Tensor) -> Tensor:
    scores = [(norm(part, scale) * projection).sum(-1, keepdim=True) for part in parts]
    shares = torch.stack(scores).softmax(0)
    return norm(sum(shares[at] * part for at, part in enumerate(parts)), weight)


def convolve(x: Tensor, taps: Tensor, is_text: Tensor) -> Tensor:
    x = pad(x.float() * is_text, (0, 0, TAPS - 1, 0))
    length = x.shape[1] - TAPS + 1
    return silu(sum(taps[:, 0, tap] * x[:, tap : tap + length] for tap in range(TAPS)))


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, goes_on: Tensor
) -> Tensor:
    """KDA's recurrence over `[row, head, chunk, position, channel]`, with `decay` as a logarithm.

    Within a chunk the corrections `β (v − Sᵀk)` are `fresh − recall · S` for the state `S` at its
    start, which makes the state at its end a linear function of that."""
    total = decay.cumsum(-2)
    middle, last = total[..., CHUNK // 2, None, :], total[..., -1:, :]
    since, earlier = (total - middle).exp(), (k * (middle - total).exp()).mT
    overlap = ((beta * k * since) @ earlier).tril(-1)
    # (1 + overlap)⁻¹, by inverting ever larger blocks of its diagonal.
    place = torch.arange(CHUNK, device=q.device)
    inverse = torch.eye(CHUNK, device=q.device) - overlap * (place[:, None] // 2 == place // 2)
    for size in (2, 4, 8):
        corner = (place[:, None] // size) ^ (place // size) == 1
        inverse = inverse - inverse @ (overlap * corner) @ inverse
    fresh, recall = inverse @ (beta * v), inverse @ (beta * k * total.exp())
    remaining = (k * (last - total).exp()).mT
    carried = (torch.diag_embed(last[..., 0, :].exp()) - remaining @ recall) * goes_on
    added = (remaining @ fresh) * goes_on
    states = [torch.zeros_like(added[:, :, 0]).flatten(0, 1)]
    for carry, add in zip(*(x.flatten(0, 1).unbind(1)[:-1] for x in (carried, added)), strict=True):
        states.append(torch.baddbmm(add, carry, states[-1]))
    state = torch.stack(states, 1).view_as(added)
    return (q * total.exp()) @ state + ((q * since) @ earlier).tril() @ (fresh - recall @ state)


@dataclass
class Packing:
    """Rows of several texts. Each starts a chunk, after at least three positions of padding."""

    is_text: Tensor
    sees: Tensor
    goes_on: Tensor

    @classmethod
    def of(cls, texts: Tensor) -> "Packing":
        """`texts` numbers each position's text from 1, and is 0 for padding."""
        firsts = texts[:, ::CHUNK]
        return cls(
            is_text=(texts > 0)[..., None],
            sees=(texts[:, :, None] == texts[:, None]).tril()[:, None],
            goes_on=(firsts == firsts.roll(-1, 1))[:, None, :, None, None],
        )


class Model:
    def __init__(self, weights: Weights, compiles: bool = False) -> None:
        self.weights = weights
        # For each layer with experts, the share of the last batch that chose each.
        self.loads: Weights = {}
        fuse = partial(torch.compile, dynamic=False, disable=not compiles)
        self.mix, self.situ, self.norm = fuse(mix), fuse(situ), fuse(norm)
        self.convolve, self.rounded = fuse(convolve), fuse(rounded)

    def within(self, prefix: str) -> Weights:
        own = ((name, value) for name, value in self.weights.items() if name.startswith(prefix))
        return {name[len(prefix) :].removesuffix(".weight"): value for name, value in own}

    def kda(self, w: Weights, x: Tensor, packing: Packing) -> Tensor:
        def chunks(x: Tensor) -> Tensor:
            return x.float().reshape(len(x), -1, CHUNK, HEADS, x.shape[-1] // HEADS).movedim(3, 1)

        q, k, v = (
            chunks(self.convolve(linear(x, w[f"{p}_proj"]), w[f"{p}_conv1d"], packing.is_text))
            for p in "qkv"
        )
        f = chunks(linear(linear(x, w["f_a_proj"]), w["f_b_proj"]) + w["dt_bias"])
        decay = GATE_BOUND * (w["A_log"][:HEADS, None, None, None].exp() * f).sigmoid()
        beta = chunks(linear(x, w["b_proj"])).sigmoid()
        q, k = (u * torch.rsqrt(u.square().sum(-1, keepdim=True) + 1e-6) for u in (q, k))
        with torch.autocast(x.device.type, enabled=False):
            o = delta_rule(q / math.sqrt(HEAD), k, v, decay, beta, packing.goes_on)
        o = self.norm(o.movedim(1, 3).flatten(1, 2), w["o_norm"]).flatten(2)
        return linear(o * linear(x, w["g_proj"]).sigmoid(), w["o_proj"])

    def mla(self, w: Weights, x: Tensor, packing: Packing) -> Tensor:
        def heads(x: Tensor) -> Tensor:
            return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)

        u = self.norm(linear(x, w["q_a_proj"]), w["q_a_layernorm"], LATENT_EPSILON)
        c, r = linear(x, w["kv_a_proj_with_mqa"]).split([LATENT, SHARED_KEY], -1)
        c = self.norm(c, w["kv_a_layernorm"], LATENT_EPSILON)
        key, value = heads(linear(c, w["kv_b_proj"])).split(HEAD, -1)
        key = torch.cat([key, r[:, None].expand(-1, HEADS, -1, -1)], -1)
        o = scaled_dot_product_attention(heads(linear(u, w["q_b_proj"])), key, value, packing.sees)
        o = o.transpose(1, 2).flatten(2)
        return linear(o * linear(x, w["g_proj"]).sigmoid(), w["o_proj"])

    def mlp(self, w: Weights, name: str, x: Tensor) -> Tensor:
        inner = self.situ(linear(x, w[f"{name}.gate_proj"]), linear(x, w[f"{name}.up_proj"]))
        return linear(inner, w[f"{name}.down_proj"])

    def experts(self, prefix: str, x: Tensor, packing: Packing) -> Tensor:
        """At this size it is quickest to run every expert, and weight the unchosen by zero."""
        w = self.within(prefix)
        with torch.autocast(x.device.type, enabled=False):
            scores = linear(x, w["gate"]).sigmoid()
        best = (scores + w["gate.e_score_correction_bias"]).topk(CHOSEN).indices
        chosen = torch.zeros_like(scores).scatter_(-1, best, 1.0)
        self.loads[prefix] = (chosen * packing.is_text).sum((0, 1)) / packing.is_text.sum()
        shares = scores * chosen / ((scores * chosen).sum(-1, keepdim=True) + 1e-20)
        z = linear(x, w["routed_expert_down_proj"])
        w1, w2, w3 = (self.rounded(w[f"experts.w{number}"]) for number in (1, 2, 3))
        inner = self.situ(linear(z, w1.flatten(0, 1)), linear(z, w3.flatten(0, 1)))
        inner = inner.unflatten(-1, (EXPERTS, -1)) * shares[..., None].to(inner.dtype)
        y = linear(inner.flatten(-2), w2.transpose(0, 1).flatten(1))
        routed = linear(self.norm(y, w["routed_expert_norm"]), w["routed_expert_up_proj"])
        return routed + self.mlp(w, "shared_experts", x)

    def logits(self, ids: Tensor, texts: Tensor) -> Tensor:
        def read(w: Weights, mixer: str, weight: str) -> Tensor:
            return self.mix([*blocks, running], w[f"{mixer}_norm"], w[f"{mixer}_proj"], w[weight])

        blocks: list[Tensor] = []
        packing = Packing.of(texts)
        running = torch.nn.functional.embedding(ids, self.weights["model.embed_tokens.weight"])
        for number in range(LAYERS):
            layer = f"model.layers.{number}."
            w, attend = self.within(layer), self.mla if number in MLA_LAYERS else self.kda
            x = read(w, "self_attention_res", "input_layernorm")
            out = attend(self.within(f"{layer}self_attn."), x, packing).float()
            if number % RESIDUAL_BLOCK == 0:
                blocks.append(running)
                running = out
            else:
                running = running + out
            x = read(w, "mlp_res", "post_attention_layernorm")
            if number == 0:
                running = running + self.mlp(w, "mlp", x)
            else:
                running = running + self.experts(f"{layer}block_sparse_moe.", x, packing)
        x = read(self.within("model."), "output_attn_res", "norm")
        return linear(x, self.weights["lm_head.weight"]).float()


def save(weights: Weights, directory: Path) -> Weights:
    """Writes the checkpoint in the release's form, and returns the weights as they are stored."""
    stored, exact = {}, {}
    for name, value in ((name, value.detach().cpu()) for name, value in weights.items()):
        if ".experts." not in name:
            is_f32 = name.endswith(("conv1d.weight", "A_log", "bias", "o_norm.weight"))
            stored[name] = value if is_f32 else value.bfloat16()
            exact[name] = stored[name].float()
            continue
        exact[name], (values, exponents) = rounded(value), to_mxfp4(value)
        codes = torch.searchsorted(torch.tensor(E2M1), values.abs()) + 8 * (values < 0)
        codes = codes.flatten(-2).to(torch.uint8)
        for expert in range(EXPERTS):
            own = name.replace(".experts.", f".experts.{expert}.")
            stored[f"{own}_packed"] = codes[expert, :, 0::2] | codes[expert, :, 1::2] << 4
            stored[f"{own}_scale"] = (exponents[expert, ..., 0] + 127).to(torch.uint8)
    tensors = {f"language_model.{name}": value.contiguous() for name, value in stored.items()}
    save_file(tensors, directory / "model.safetensors")
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": text_config()}
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return exact


def text_config() -> dict[str, object]:
    return {
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": EPSILON,
        "attn_res_block_size": RESIDUAL_BLOCK,
        "activation_situ_beta": GATE_BETA,
        "activation_situ_linear_beta": UP_BETA,
        "linear_attn_config": {
            "full_attn_layers": [layer + 1 for layer in MLA_LAYERS],
            "kda_layers": [layer + 1 for layer in range(LAYERS) if layer not in MLA_LAYERS],
            "num_heads": HEADS,
            "head_dim": HEAD,
            "short_conv_kernel_size": TAPS,
            "gate_lower_bound": GATE_BOUND,
        },
        "num_attention_heads": HEADS,
        "q_lora_rank": Q_RANK,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": HEAD,
        "qk_rope_head_dim": SHARED_KEY,
        "v_head_dim": HEAD,
        "first_k_dense_replace": 1,
        "intermediate_size": DENSE,
        "num_experts": EXPERTS,
        "num_experts_per_token": CHOSEN,
        "num_shared_experts": SHARED_EXPERTS,
        "moe_intermediate_size": EXPERT_INNER,
        "routed_expert_hidden_size": EXPERT_LATENT,
        "routed_scaling_factor": 1.0,
    }
