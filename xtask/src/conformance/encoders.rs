//! Our block encoders and decoders against GGML's own, on real rows and on hard ones.
//!
//! IQ1 sorts with `qsort`. Its bytes are equal too under glibc's, which keeps ties in order.

use std::iter::zip;
use std::path::Path;

use hf2q_quant::{BlockType, Isa};

use super::CheckContext;
use crate::Result;
use crate::peers::LARGE_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("encoders", every_type)];

const IMPORTANCES: [&str; 3] = ["0", "1", "2"];

fn every_type(context: &CheckContext) -> Result<()> {
    let rounds = if context.thorough { "16" } else { "1" };
    let ids = BlockType::ALL.map(|ty| ty.id().to_string());
    let folder = context.result("encoders", &[], (rounds, &ids), |folder| {
        let mut peer = context.peers.python("oracles/peer_encoders.py");
        peer.arg(context.peers.folder().join("build/bin/libggml-base.so"));
        peer.arg(context.peers.checkpoint(LARGE_MODEL)).arg(folder).arg(rounds).args(&ids).succeeds()
    })?;

    let values = floats(&folder.join("values"))?;
    let noise = std::fs::read(folder.join("noise"))?;
    let mut importances = vec![("plain", None)];
    for label in IMPORTANCES {
        importances.push((label, Some(floats(&folder.join(format!("importance.{label}")))?)));
    }
    let isas: Vec<_> = Isa::ALL.into_iter().filter(|isa| isa.is_supported()).collect();
    for ty in BlockType::ALL {
        let mut theirs = Vec::new();
        for (label, importance) in &importances {
            theirs = std::fs::read(folder.join(format!("{ty}.{label}")))?;
            for isa in &isas {
                let mut ours = vec![0; ty.row_bytes(values.len())];
                ty.encode_weighted(Some(*isa), &values, importance.as_deref(), &mut ours);
                if ours != theirs {
                    let block = zip(&ours, &theirs).take_while(|(a, b)| a == b).count() / ty.block_bytes();
                    return Err(format!("{ty}.{label} differs with {isa}, from block {block}").into());
                }
            }
        }
        compare_decoding(ty, &theirs, &folder.join(format!("{ty}.decoded")))?;
        compare_decoding(ty, &noise, &folder.join(format!("{ty}.noise")))?;
    }
    println!(
        "  {} types encode {} values to GGML's bytes, plain and under {} importances, with {isas:?}",
        BlockType::ALL.len(),
        values.len(),
        IMPORTANCES.len()
    );
    println!("  and they decode those bytes, and random ones, to GGML's bits");
    Ok(())
}

fn compare_decoding(ty: BlockType, bytes: &[u8], expected: &Path) -> Result<()> {
    let theirs = floats(expected)?;
    let mut ours = vec![0.0; bytes.len() / ty.block_bytes() * ty.block_len()];
    ty.decode(&bytes[..ty.row_bytes(ours.len())], &mut ours);
    let is_same = |(a, b): &(&f32, &f32)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    match zip(&ours, &theirs).take_while(is_same).count() {
        same if same == ours.len().max(theirs.len()) => Ok(()),
        index => Err(format!("value {index} differs from that in {}", expected.display()).into()),
    }
}

fn floats(path: &Path) -> Result<Vec<f32>> {
    Ok(std::fs::read(path)?.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect())
}
