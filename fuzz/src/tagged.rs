//! The parser of replies whose arguments are in tags.
#![no_main]

use hf2q_fuzz::Sample::{Dsml, Glm, MiniMax, QwenXml};

libfuzzer_sys::fuzz_target!(|input: &[u8]| hf2q_fuzz::check_reply(&[QwenXml, MiniMax, Dsml, Glm], input));
