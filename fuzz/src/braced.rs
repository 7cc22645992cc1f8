//! The parser of replies whose arguments are in brackets.
#![no_main]

use hf2q_fuzz::Sample::{Array, Gemma, Hermes, Llama, Mistral, Python};

libfuzzer_sys::fuzz_target!(|input: &[u8]| hf2q_fuzz::check_reply(
    &[Hermes, Llama, Gemma, Mistral, Array, Python],
    input
));
