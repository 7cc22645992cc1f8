//! The settings that may go unread, since they change nothing: at all, or at their usual values.
//!
//! A table applies only to a setting that the family has not claimed. `*` stands for any start or end of a name.

pub enum Inert {
    Always,
    /// At one of these numbers. False is 0, true is 1, and a list counts by each of its items.
    At(&'static [f32]),
    /// At one of these texts.
    Named(&'static [&'static str]),
    /// At the value of this other GGUF key.
    Like(&'static str),
}

use Inert::{Always, At, Like, Named};

const OFF: Inert = At(&[0.0]);
const ON: Inert = At(&[1.0]);
/// Writers give 0 for a factor that is not in use.
const NO_FACTOR: Inert = At(&[0.0, 1.0]);

pub type InertRules = &'static [(Inert, &'static [&'static str])];

pub fn rule(table: InertRules, name: &str) -> Option<&'static Inert> {
    let matches = |pattern: &&str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (None, Some(start)) => name.starts_with(start),
        (None, None) => name == *pattern,
    };
    table.iter().find(|(_, patterns)| patterns.iter().any(matches)).map(|(rule, _)| rule)
}

/// Keys outside any architecture that change what the tensors mean. None of them is inert.
pub const FOREIGN_PREFIXES: [&str; 2] = ["lilicorr.", "adapter."];

/// A model's keys, without the architecture's prefix.
#[rustfmt::skip]
pub const MODEL: InertRules = &[
    // Sizes that the tensors repeat. What they count has tensors, which are claimed or refused.
    (Always, &["vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"]),
    (Always, &["expert_shared_count", "classifier.output_labels"]),
    // Details of something that is not in use: experts, their groups, the other kind of norm, or YaRN.
    (Always, &["expert_used_count", "expert_group_used_count"]),
    (Always, &["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"]),
    (Always, &["rope.scaling.original_context_length", "rope.scaling.finetuned", "rope.scaling.yarn_attn_factor"]),
    (Always, &["rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow", "rope.scaling.yarn_truncate"]),
    // Text has the same position on every axis.
    (Always, &["rope.dimension_sections", "rope.mrope_section", "mrope_sections"]),
    // Early converters wrote these, and no engine read them for our architectures.
    (Always, &["use_parallel_residual", "tensor_data_layout"]),
    // Ollama's, for towers in the model's file, and for whether a server normalises.
    (Always, &["vision.*", "audio.*", "*_token_id", "normalize_embeddings"]),
    (Like("embedding_length"), &["embedding_length_out", "target_hidden_size"]),
    (Like("attention.head_count"), &["attention.head_count_kv"]),
    (Like("attention.key_length"), &["attention.head_dim", "attention.key_length_swa", "attention.value_length_swa"]),
    (Like("rope.dimension_count"), &["rope.dimension_count_swa"]),
    (Like("rope.freq_base"), &["rope.freq_base_swa"]),
    (OFF, &["expert_count", "leading_dense_block_count", "moe_every_n_layers", "nextn_predict_layers"]),
    (OFF, &["n_deepstack_layers", "hyper_connection.count", "classifier_free_guidance", "pooling_type"]),
    (OFF, &["attention.sliding_window", "attention.sliding_window_pattern", "attention.scale"]),
    (OFF, &["attention.max_alibi_bias", "attention.clamp_kqv", "attn_logit_softcapping", "final_logit_softcapping"]),
    (OFF, &["rope.scaling.alpha", "rope.scaling.yarn_log_multiplier"]),
    (ON, &["attention.rope_pattern", "rope.mrope_interleaved", "rope.scaling.attn_factor", "ssm.v_head_reordered"]),
    (ON, &["expert_weights_norm", "norm_top_k_prob"]),
    (NO_FACTOR, &["rope.scaling.factor", "rope.scale_linear", "rope.scaling.yarn_ext_factor", "attention.value_scale"]),
    (NO_FACTOR, &["logit_scale", "embedding_scale", "residual_scale", "expert_weights_scale", "expert_group_count"]),
    // No function, or softmax.
    (At(&[0.0, 1.0]), &["expert_gating_func"]),
    // The first row.
    (At(&[2.0]), &["classifier.pooling_type"]),
    (Named(&["tanh"]), &["classifier.activation"]),
    (Named(&["none"]), &["rope.scaling.type"]),
    (Named(&["tyxz"]), &["rope.section_order"]),
];

/// A projector's keys, without `clip.`.
#[rustfmt::skip]
pub const PROJECTOR: InertRules = &[
    // Other towers in the same file.
    (Always, &["audio.*", "gen.*", "has_audio_encoder", "has_gen_audio_encoder", "has_text_encoder"]),
    // The kind was read to choose the tower. One that fills a fixed area has no use for the other two.
    (Always, &["projector_type", "vision.projector_type", "vision.image_size", "vision.image_min_pixels"]),
    (Like("vision.attention.head_count"), &["vision.attention.head_count_kv"]),
    (Like("vision.rope.freq_base"), &["rope.freq_base"]),
    (ON, &["has_vision_encoder", "use_gelu"]),
    (OFF, &["use_silu", "has_llava_projector", "minicpmv_version", "vision.n_wa_pattern"]),
    (At(&[3.0]), &["vision.num_channels"]),
    (At(&[2.0]), &["vision.temporal_patch_size"]),
    (Named(&["flat"]), &["vision.mm_patch_merge_type"]),
];

/// The settings of a `config.json`.
#[rustfmt::skip]
pub const CONFIG: InertRules = &[
    // What transformers saves with any model.
    (Always, &["_*", "*_version", "*_token_id", "*_token_index", "*dtype", "architectures", "auto_map", "model_type"]),
    (Always, &["id2label", "label2id", "num_labels", "problem_type", "return_dict", "tokenizer_class", "use_cache"]),
    (Always, &["output_attentions", "output_hidden_states", "output_router_logits", "chunk_size_feed_forward"]),
    (Always, &["text_config", "vision_config", "audio_config", "vision_soft_tokens_per_image", "tie_word_embeddings"]),
    // Training.
    (Always, &["*dropout", "*dropout_prob", "initializer_range", "gradient_checkpointing", "pretraining_tp"]),
    (Always, &["router_aux_loss_coef", "router_jitter_noise", "unsloth_*", "hf2q"]),
    // Generation, which old versions kept here.
    (Always, &["max_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "*_penalty", "num_beam*"]),
    (Always, &["num_return_sequences"]),
    // The checkpoint's reader obeys these.
    (Always, &["quantization", "quantization_config", "compression_config"]),
    // The tensors decide.
    (Always, &["*_bias", "vocab_size_per_layer_input", "num_nextn_predict_layers", "mtp_use_dedicated_embeddings"]),
    // transformers gives a window only to the families that read these.
    (Always, &["sliding_window", "max_window_layers"]),
    // Details of a kind of rope that is not in use. transformers reads no `attn_factor` in any.
    (Always, &["rope_parameters.rope_theta", "rope_parameters.factor", "rope_parameters.finetuned"]),
    (Always, &["rope_parameters.original_max_position_embeddings", "rope_parameters.beta_*", "rope_parameters.truncate"]),
    (Always, &["rope_parameters.low_freq_factor", "rope_parameters.high_freq_factor", "rope_parameters.mscale*"]),
    (Always, &["rope_parameters.attention_factor", "rope_parameters.attn_factor", "rope_parameters.mrope_section"]),
    (Always, &["dflash_config.num_target_layers"]),
    (Named(&["default"]), &["rope_parameters.rope_type"]),
    (ON, &["*.partial_rotary_factor", "rope_parameters.extrapolation_factor", "rope_parameters.mrope_interleaved"]),
    (ON, &["dflash_config.attention_value_scale"]),
    // transformers applies these to any model.
    (ON, &["is_causal"]),
    (Named(&["full_attention"]), &["layer_types"]),
    (OFF, &["per_layer_config", "attention_chunk_size", "add_cross_attention", "is_encoder_decoder", "pruned_heads"]),
    // Relatives that borrow a class's name are told by these, which other engines obey.
    (OFF, &["rope_interleaved", "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "hadamard_config"]),
    (ON, &["no_rope_layers", "embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"]),
    (NO_FACTOR, &["n_group"]),
];
