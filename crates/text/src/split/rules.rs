//! What each value of `tokenizer.ggml.pre` stands for.

use super::patterns::*;

pub(crate) struct Rules {
    /// We write the first name, and read them all.
    pub names: &'static [&'static str],
    /// Each pattern cuts the words of the one before it.
    pub patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token. This and the rest hold unless a key says otherwise.
    pub ignores_merges: bool,
    pub adds_bos: bool,
    /// The two texts of a pair get a separator between them.
    pub adds_separator: bool,
    pub composes: bool,
}

const fn rules(names: &'static [&'static str], patterns: &'static [&'static str]) -> Rules {
    Rules { names, patterns, ignores_merges: false, adds_bos: false, adds_separator: false, composes: false }
}

impl Rules {
    const fn ignoring_merges(self) -> Self {
        Self { ignores_merges: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn with_separator(self) -> Self {
        Self { adds_separator: true, ..self }
    }

    const fn composing(self) -> Self {
        Self { composes: true, ..self }
    }
}

/// Of the rows with the same patterns, a conversion takes the first that fits.
pub(super) static KNOWN: &[Rules] = &[
    rules(&["gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "trillion", "a.x-4.0"], &[GPT2]),
    rules(&["exaone4", "granite-docling", "modern-bert"], &[GPT2]),
    rules(&["jina-v2-es", "jina-v2-de", "jina-es", "jina-de"], &[GPT2]),
    rules(&["roberta-bpe", "jina-v1-en", "jina-v2-code"], &[GPT2]).with_separator(),
    rules(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"],
        &[DIGIT, GPT2],
    ),
    rules(&["falcon"], FALCON),
    rules(&["chameleon"], CHAMELEON).with_bos(),
    rules(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    rules(&["viking"], &[BLOOM, DIGIT]),
    rules(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"],
        &[LLAMA3],
    )
    .ignoring_merges()
    .with_bos(),
    rules(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    rules(&["glm4", "glm5"], &[LLAMA3]).ignoring_merges(),
    rules(&["minicpm5"], &[THREE_DIGITS, MINICPM5]).ignoring_merges(),
    rules(&["k2-horizon"], &[K2_HORIZON]),
    rules(&["qwen2", "deepseek-r1-qwen", "megrez"], &[QWEN2]).composing(),
    rules(&["stablelm2", "kormo", "f2llmv2", "domyn-edge", "hunyuan", "solar-open", "grok-2"], &[QWEN2]),
    // Their own pattern is spelled differently, and cuts in the same places.
    rules(&["bailingmoe", "bailingmoe2", "llada-moe"], &[QWEN2]),
    rules(&["laguna"], &[LINES, QWEN2]),
    rules(&["qwen35"], &[QWEN35]),
    rules(&["ufakzeka"], &[UFAKZEKA]),
    rules(&["seed-coder"], &[SEED_CODER]),
    rules(&["exaone-moe"], &[EXAONE_MOE]),
    rules(&["tekken", "pixtral"], &[TEKKEN]).ignoring_merges().with_bos(),
    rules(&["tekken-num3"], &[TEKKEN_THOUSANDS]).ignoring_merges().with_bos(),
    rules(&["gpt-4o", "llama4", "inkling2", "granite-embed-multi-97m"], &[O200K]).ignoring_merges(),
    rules(&["minimax-m2", "kanana2", "talkie"], &[O200K]),
    rules(&["tiny_aya", "cohere2moe"], &[THOUSANDS, O200K]),
    rules(&["kimi-k2"], &[KIMI]),
    rules(&["youtu"], YOUTU).ignoring_merges(),
    rules(&["flint"], FLINT),
    rules(&["deepseek-llm"], DEEPSEEK_LLM),
    rules(&["deepseek-coder"], DEEPSEEK_CODER),
    rules(&["deepseek-v3", "joyai-llm", "hunyuan-dense", "hy_v4"], DEEPSEEK_V3),
    rules(&["spark2_5"], SPARK),
];

impl Rules {
    pub fn named(name: &str) -> Option<&'static Rules> {
        KNOWN.iter().find(|rules| rules.names.contains(&name))
    }

    /// The rules with these patterns. Where several have them, `ignores_merges` chooses.
    pub fn matching(patterns: &[String], ignores_merges: bool) -> Option<&'static Rules> {
        // Some files hold a line break where others hold its escape.
        let patterns: Vec<_> = patterns.iter().map(|p| p.replace('\r', r"\r").replace('\n', r"\n")).collect();
        let candidates = KNOWN.iter().filter(|rules| rules.patterns == patterns);
        candidates.min_by_key(|rules| rules.ignores_merges != ignores_merges)
    }
}
