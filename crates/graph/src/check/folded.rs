//! Cases for weights that are stored in a rotated basis.

use std::sync::Arc;

use hf2q_quant::BlockType::F32;

use super::case::{Case, F32_SUMS, case};
use super::layers::project;
use super::random::Random;
use crate::{Folding, Routing};

fn folding(r: &mut Random, run: usize, signs: usize, transposed: Option<[usize; 2]>) -> Option<Arc<Folding>> {
    let signs = r.values(signs, 1.0).into_iter().map(f32::signum).collect();
    Some(Arc::new(Folding { run, signs, transposed }))
}

pub fn cases() -> Vec<Case> {
    let shapes = [
        ("short runs", [32, 96], 96, None),
        ("runs of a small workgroup, and no signs", [128, 384], 0, None),
        ("long runs", [1024, 2048], 2048, None),
        ("heads in another order", [256, 768], 768, Some([3, 64])),
    ];
    let matmul = |(why, [run, width], signs, transposed): (&str, [usize; 2], usize, _)| {
        case(format!("folded weights, {why}"), F32_SUMS, |g, r| {
            let weight = r.matrix(F32, [24, width]).with_folding(folding(r, run, signs, transposed));
            g.input(width).matmul(&weight)
        })
    };
    let mut cases: Vec<Case> = shapes.map(matmul).into();
    cases.push(case("folded weights, a table and experts".into(), F32_SUMS, |g, r| {
        let shared = folding(r, 128, 256, None);
        let mut folded = |shape| r.matrix(F32, shape).with_folding(shared.clone());
        let [table, up, down] = [[20, 256], [3 * 256, 256], [3 * 20, 256]].map(&mut folded);
        let x = g.embed(&table);
        let route = project(x, r, 3).route(Routing::top(2));
        x.routed_matmul(route, &up).routed_matmul(route, &down).combine(route) + x.matmul(&table)
    }));
    cases
}
