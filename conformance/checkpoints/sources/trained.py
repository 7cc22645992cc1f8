"""What training leaves behind: PyTorch's own files, and PEFT's adapters."""

import peft
import torch

from checkpoints.sources.base import VOCAB, Cases, Config, model, write_json

# Sums in another order can round a bf16 weight the other way, or move an f32 one by its last bits.
TOLERANCES = {torch.bfloat16: 2.0**-8, torch.float32: 1e-6}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def pickles(cases: Cases) -> None:
    for name, is_zip, protocol, shards in [
        ("bin", True, 2, 1),
        ("bin-sharded", True, 4, 3),
        ("bin-legacy", False, 2, 1),
    ]:
        values = model(torch.float16 if shards > 1 else torch.bfloat16, tied=shards == 1).state_dict()
        # Windows on one storage, a matrix saved by columns, and one with gaps.
        keys = [f"model.layers.0.self_attn.{module}.weight" for module in ATTENTION]
        fused = torch.cat([values[key] for key in keys[:3]])
        values.update(zip(keys[:3], fused.split([256, 128, 128]), strict=True))
        values[keys[3]] = values[keys[3]].T.contiguous().T
        values["model.norm.weight"] = torch.nn.Parameter(
            values["model.norm.weight"].repeat_interleave(3)[1::3]
        )
        values["model.layers.0.input_layernorm.weight"] = values[
            "model.layers.0.input_layernorm.weight"
        ].double()

        folder = cases.folder(name, "source", {"tie_word_embeddings": shards == 1})
        files = [f"pytorch_model-{index + 1:05}-of-{shards:05}.bin" for index in range(shards)]
        homes = {
            key: files[index % shards] if shards > 1 else "pytorch_model.bin"
            for index, key in enumerate(values)
        }
        for file in set(homes.values()):
            part = values if shards == 1 else {key: values[key] for key in values if homes[key] == file}
            torch.save(part, folder / file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        if shards > 1:
            write_json(folder / "pytorch_model.bin.index.json", {"weight_map": homes})
        cases.expect(name, "torch", values)


def adapter(
    cases: Cases,
    name: str,
    settings: Config,
    dtype: torch.dtype = torch.float32,
    tied: bool = False,
    added: int = 0,
) -> None:
    base = model(dtype, tied)
    base.save_pretrained(cases.folder(name, "base"))
    if added:
        base.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    trained = peft.get_peft_model(base, peft.LoraConfig(**{"r": 8, "lora_alpha": 12, **settings}))
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.05)
    # A path that holds wherever the cases are moved.
    trained.peft_config["default"].base_model_name_or_path = "../base"
    saving = {"safe_serialization": "bin" not in name, "save_embedding_layers": added > 0 or "auto"}
    trained.save_pretrained(cases.out / name / "source", **saving)

    if tied and "lm_head" in settings["target_modules"]:
        # As PEFT advises: a merge into a tied head would change the embedding too, unlike training.
        base.lm_head.base_layer.weight = torch.nn.Parameter(base.lm_head.base_layer.weight.clone())
    merged = trained.merge_and_unload()
    values = merged.state_dict()
    if merged.config.tie_word_embeddings:
        del values["lm_head.weight"]
    cases.expect(name, "peft", values, TOLERANCES[dtype])


def write(cases: Cases) -> None:
    pickles(cases)
    patterns = {
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {r"layers\.\d+\.mlp\.(up|gate)_proj": 5, "o_proj": 40},
    }
    attention = {"target_modules": ATTENTION}
    adapter(cases, "lora-bf16", {"target_modules": "all-linear"}, torch.bfloat16)
    adapter(cases, "lora-patterns-bin", {"target_modules": "all-linear", "use_rslora": True, **patterns})
    adapter(cases, "lora-dora", {**attention, "use_dora": True})
    adapter(cases, "lora-embedding", {"target_modules": ["embed_tokens", "lm_head"]}, torch.bfloat16, added=8)
    adapter(
        cases, "lora-saved", {**attention, "modules_to_save": ["embed_tokens", "lm_head", "norm"]}, added=8
    )
    adapter(cases, "lora-tied-resized", attention, tied=True, added=8)
    adapter(cases, "lora-tied-saved", {**attention, "modules_to_save": ["embed_tokens"]}, tied=True)
    adapter(cases, "lora-tied-head", {"target_modules": ["lm_head"]}, tied=True)
    kept = {**attention, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    adapter(cases, "lora-kept-tied", kept, tied=True)
