use hf2q_fixtures::Tiny;
use serde_json::json;

use super::{log, shaped, type_in, write};
use crate::User;

#[test]
fn each_apex_tier_has_its_types_at_each_distance_from_an_end() {
    // Routed experts under 5 blocks from an end, under 10, and the rest; shared experts under 5, and the
    // rest; other matrices under 3, and the rest.
    let tiers = [
        ("quality i-quality", "q6_k q5_k iq4_xs q8_0 q8_0 q6_k q6_k"),
        ("balanced i-balanced", "q6_k q5_k q5_k q8_0 q8_0 q6_k q6_k"),
        ("compact i-compact", "q4_k q3_k q3_k q6_k q6_k q4_k q4_k"),
        ("mini", "q3_k q3_k iq2_s q5_k q4_k q4_k q3_k"),
        ("nano", "q3_k iq2_s iq2_xxs q5_k q4_k q4_k q3_k"),
        ("micro", "q3_k iq2_xs iq1_m q5_k q4_k q4_k q3_k"),
    ];
    let user = User::new();
    // It has 24 layers, and a block for drafting.
    write(&user, "shape.json", shaped("qwen35-moe", json!({})).config);
    for (tier, types) in
        tiers.iter().flat_map(|(names, types)| names.split(' ').map(move |name| (name, types)))
    {
        let types: Vec<_> = types.split(' ').collect();
        let plan = user.json(&format!("convert shape.json --random-weights --dry-run --quant apex-{tier}"));
        assert_eq!([type_in(&plan, "token_embd"), type_in(&plan, "output")], ["q6_k"; 2]);
        let mut routed = 0;
        for tensor in plan["tensors"].as_array().unwrap() {
            let name = tensor["name"].as_str().unwrap();
            let Some((block, kind)) = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) else {
                continue;
            };
            let distance = block.parse().map(|block: usize| block.min(24 - block)).unwrap();
            let expected = match kind {
                _ if tensor["shape"][1].is_null() || kind.contains("gate_inp") || kind.contains("conv1d") => {
                    "f32"
                }
                _ if kind.ends_with("_exps.weight") => {
                    types[usize::from(distance >= 5) + usize::from(distance >= 10)]
                }
                _ if kind.ends_with("_shexp.weight") => types[3 + usize::from(distance >= 5)],
                _ => types[5 + usize::from(distance >= 3)],
            };
            assert_eq!(tensor["type"], expected, "{tier}: {name}");
            routed += usize::from(kind.contains("_exps"));
        }
        assert_eq!(routed, 3 * 25);
    }
}

#[test]
fn a_tier_that_needs_an_importance_matrix_is_refused_without_one() {
    let user = User::with(&shaped(
        "eight-experts",
        json!({ "num_hidden_layers": 1, "hidden_size": 32, "moe_intermediate_size": 32 }),
    ));
    for tier in ["i-quality", "i-balanced", "i-compact", "mini", "nano", "micro"] {
        user.is_refused(1, &format!("convert tiny:apex-{tier}"), "needs an importance matrix");
    }
    user.exits(0, "convert tiny:APEX-Compact");
    assert_eq!(user.json("info tiny-apex-compact.gguf")["metadata"]["hf2q.recipe"], "apex-compact");
}

#[test]
fn overrides_apply_and_idle_ones_are_reported() {
    let user = User::with(&Tiny::default());
    let line = r"convert tiny --dry-run --tensor-type 1\.ffn_(up|gate)=Q4_0 --tensor-type ffn_up=f16 --tensor-type nothing=q6_k";
    let plan = user.json(line);
    assert_eq!(
        ["blk.1.ffn_up", "blk.0.ffn_up", "blk.0.ffn_gate"].map(|name| type_in(&plan, name)),
        ["q4_0", "f16", "q8_0"]
    );
    let log = log(&user, line);
    assert!(log.contains("`--tensor-type nothing=q6_k` matches no") && log.lines().count() == 1, "{log}");
    user.is_refused(1, "convert tiny --tensor-type attn_k=iq2_xs", "`blk.0.attn_k.weight` would be iq2_xs");
}
