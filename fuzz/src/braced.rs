//! The parser of replies whose arguments are in braces.
#![no_main]

use hf2q_text::reply::Syntax::{Gemma, Hermes, Llama};

libfuzzer_sys::fuzz_target!(|input: &[u8]| hf2q_fuzz::check_reply([Hermes, Llama, Gemma], input));
