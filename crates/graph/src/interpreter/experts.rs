//! Routing, and the matmuls of the experts that it chose.

use std::iter::zip;

use super::{highest, rows, softmax};
use crate::function::{sigmoid, softplus};
use crate::{ExpertGroups, Routing, Score, Weight};

pub fn route(logits: &[f32], fixed: Option<&[f32]>, routing: &Routing) -> Vec<f32> {
    let experts = logits.len();
    let logits = logits.iter().map(|&logit| f64::from(logit));
    let scores: Vec<f64> = match routing.score {
        Score::Softmax => softmax(logits),
        Score::Sigmoid => logits.map(sigmoid).collect(),
        Score::SqrtSoftplus => logits.map(|logit| softplus(logit).sqrt()).collect(),
    };
    let or_all =
        |weight: &Option<Weight>, value| weight.as_ref().map_or(vec![value; experts], Weight::decode);
    let chosen = match fixed {
        Some(numbers) => numbers.iter().map(|&number| (number as usize).min(experts - 1)).collect(),
        None => {
            let biased =
                zip(&scores, or_all(&routing.bias, 0.0)).map(|(score, bias)| score + f64::from(bias));
            let mut merits: Vec<f64> = biased.collect();
            if let Some(groups) = routing.groups {
                keep_best_groups(&mut merits, groups);
            }
            highest(&merits, routing.chosen)
        }
    };
    let sum = chosen.iter().map(|&expert| scores[expert]).sum::<f64>() + f64::from(Routing::SUM_FLOOR);
    let total = if routing.normalise { sum } else { 1.0 };
    let own_scales = or_all(&routing.expert_scales, 1.0);
    let shares =
        chosen.iter().map(|&expert| (scores[expert] / total) as f32 * routing.scale * own_scales[expert]);
    chosen.iter().map(|&expert| expert as f32).chain(shares).collect()
}

fn keep_best_groups(merits: &mut [f64], groups: ExpertGroups) {
    let size = merits.len() / groups.count;
    let best_two = |group: &[f64]| highest(group, 2).into_iter().map(|nth| group[nth]).sum();
    let kept = highest(&merits.chunks(size).map(best_two).collect::<Vec<f64>>(), groups.kept);
    for (number, group) in merits.chunks_mut(size).enumerate() {
        if !kept.contains(&number) {
            group.fill(f64::NEG_INFINITY);
        }
    }
}

pub fn routed_matmul(x: &[f32], route: &[f32], chosen: usize, weight: &Weight, experts: usize) -> Vec<f32> {
    let columns = weight.columns();
    let outputs = weight.rows() / experts;
    // A pick is one row's choice of one expert.
    let picks: Vec<usize> =
        route.chunks(2 * chosen).flat_map(|row| &row[..chosen]).map(|&n| n as usize).collect();
    let picks_an_input = if x.len() == picks.len() * columns { 1 } else { chosen };
    let mut result = vec![0.0; picks.len() * outputs];
    for expert in 0..experts {
        let own = || (0..picks.len()).filter(|&pick| picks[pick] == expert);
        let inputs: Vec<f32> =
            own().flat_map(|pick| &x[pick / picks_an_input * columns..][..columns]).copied().collect();
        let output_rows = rows::matmul(&inputs, &weight.slice(expert * outputs..(expert + 1) * outputs));
        for (pick, output_row) in zip(own(), output_rows.chunks(outputs)) {
            result[pick * outputs..][..outputs].copy_from_slice(output_row);
        }
    }
    result
}

pub fn scale(x: &[f32], route: &[f32], scales: &[f32]) -> Vec<f32> {
    let runs = zip(x.chunks(x.len() / (route.len() / 2)), route);
    runs.flat_map(|(run, &expert)| run.iter().map(move |x| x * scales[expert as usize])).collect()
}

pub fn bias(x: &[f32], route: &[f32], biases: &Weight) -> Vec<f32> {
    let of_expert = |expert: f32| biases.slice(expert as usize..expert as usize + 1).decode();
    let runs = zip(x.chunks(biases.columns()), route);
    runs.flat_map(|(run, &expert)| zip(run, of_expert(expert)).map(|(x, bias)| x + bias)).collect()
}
