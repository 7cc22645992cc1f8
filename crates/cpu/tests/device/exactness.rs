use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::check::{self, Random, Trial};
use hf2q_graph::{
    Batch, Compressed, Device, Graph, Interpreter, KvType, Mask, PAGE_ROWS, PlanLimits, ScoreTerms,
    StateLayout,
};
use hf2q_quant::BlockType;

use crate::{every_isa, supported_isas};

pub fn bits(device: &dyn Device, graph: &Graph, kv_type: KvType, steps: &[Vec<usize>]) -> Vec<u32> {
    Trial::new(device, graph, kv_type)
        .unwrap()
        .run(steps)
        .unwrap()
        .concat()
        .iter()
        .map(|x| x.to_bits())
        .collect()
}

/// Seeded ways of cutting sequences of these lengths into ragged steps.
fn random_steps(random: &mut Random, mut lengths: [usize; 3]) -> Vec<Vec<usize>> {
    let mut steps = Vec::new();
    while lengths != [0; 3] {
        let longest = [2, 6, 20, 100][random.below(4)];
        let step = lengths.map(|left| random.below(longest).min(left));
        lengths = [0, 1, 2].map(|sequence| lengths[sequence] - step[sequence]);
        if step != [0; 3] {
            steps.push(step.to_vec());
        }
    }
    steps
}

/// More heads than an item of latent attention takes, and more entries than an item of selection.
fn wide_selection() -> Graph {
    let r = &mut Random::new(3);
    Graph::build(|g| {
        let x = g.input(70 * 8);
        let queries = x.heads(70);
        let cache = g.latent_cache(x.slice(0..8), 1);
        let chosen = queries.select(x.slice(8..78), cache, 75);
        chosen.concat(queries.attend_latent(cache, 5, Compressed::Chosen(cache, chosen), &r.vector(70)))
    })
}

pub fn graphs() -> [(&'static str, Graph); 9] {
    let cases = check::operation_cases();
    let named =
        |start| (start, cases.iter().find(|case| case.name.starts_with(start)).unwrap().graph.clone());
    [
        ("f16 decoder", check::decoder(BlockType::F16)),
        ("q8_0 decoder", check::decoder(BlockType::Q8_0)),
        ("q4_k decoder", check::decoder(BlockType::Q4K)),
        ("hybrid", check::hybrid()),
        ("sparse", check::sparse()),
        ("indexed", check::indexed()),
        ("wide selection", wide_selection()),
        named("scan, odd heads in groups"),
        named("attention, values inside keys, many heads"),
    ]
}

#[test]
fn a_row_does_not_depend_on_its_step_or_the_threads() {
    let lengths = [200, 70, 30];
    let mut random = Random::new(5);
    for (nth, (name, graph)) in graphs().into_iter().enumerate() {
        let graph = graph.with_taps(&[]);
        let kv_type = KvType::ALL[nth % KvType::ALL.len()];
        for isa in supported_isas() {
            let whole = bits(&Cpu::new(Some(isa), Some(1)), &graph, kv_type, &[lengths.to_vec()]);
            let steps = random_steps(&mut random, lengths);
            let cpu = Cpu::new(Some(isa), Some(2 + random.below(6)));
            assert!(bits(&cpu, &graph, kv_type, &steps) == whole, "{name} on {cpu}, in steps {steps:?}");
        }
    }
}

/// Two threads take these pages in two waves, and the last row's page is new to the other rows.
#[test]
fn sharing_out_the_pages_of_deep_attention_changes_no_bit() {
    const DEPTH: usize = 35 * PAGE_ROWS - 2;
    let r = &mut Random::new(4);
    let terms =
        ScoreTerms { sinks: Some(r.vector(7)), relative_bias: Some(r.matrix(BlockType::F32, [7, 9])) };
    let graph = Graph::build(|g| {
        let x = g.input(7 * 8);
        let cache = g.kv_cache(x.slice(0..8).heads(1), x.slice(8..28).heads(1));
        let latent =
            x.slice(0..28).repeat(7).heads(7).attend(g.latent_kv_cache(x.slice(3..31), 20), Mask::Causal);
        latent
            + x.heads(7).attend(cache, Mask::Causal)
            + x.heads(7).attend_with(cache, Mask::Causal, None, terms)
    });
    let graph = graph.with_taps(&[]);
    let rows = Random::new(8).values((DEPTH + 3) * 7 * 8, 1.0);
    let pages: Vec<u32> = (0..36).rev().collect();
    for kv_type in KvType::ALL {
        let last_rows = |threads| {
            let cpu = Cpu::new(None, Some(threads));
            let state = cpu
                .state(&StateLayout { pages: pages.len(), ..StateLayout::empty(&graph, kv_type) })
                .unwrap();
            let mut plan =
                cpu.plan(&graph, &state, PlanLimits { rows: DEPTH, outputs: 3, sequences: 1 }).unwrap();
            let [_, last] = [0..DEPTH, DEPTH..DEPTH + 3].map(|indices| {
                let mut batch = Batch::default();
                batch.begin_sequence(indices.start, &pages);
                for index in indices {
                    batch.push_ready(&rows[index * 56..][..56], 0, index >= DEPTH);
                }
                plan.run(&batch).unwrap().to_vec()
            });
            last
        };
        let want = last_rows(1);
        assert!(want.len() == 3 * 7 * 20 && last_rows(2) == want && last_rows(5) == want, "{kv_type}");
    }
}

#[test]
fn neither_taps_nor_the_vector_instructions_change_a_bit() {
    for (name, graph) in graphs() {
        let steps = [vec![21], vec![1, 2]];
        let want = bits(&Cpu::new(None, Some(1)), &graph, KvType::F16, &steps);
        // The portable path may lack a fused multiply-add, so it stands in only where it is the best.
        for cap in supported_isas().filter(|&isa| isa != Isa::Portable).chain([Isa::best(None)]) {
            let cpu = Cpu::new(Some(cap), Some(1));
            assert!(bits(&cpu, &graph.with_taps(&[]), KvType::F16, &steps) == want, "{name} on {cpu}");
        }
    }
}

#[test]
fn selection_over_several_items_matches_the_interpreter() {
    let graph = wide_selection();
    let run = |device: &dyn Device| {
        Trial::new(device, &graph, KvType::F32)
            .unwrap()
            .run(&[vec![300], vec![120], vec![1]])
            .unwrap()
            .concat()
    };
    let want = run(&Interpreter);
    for cpu in every_isa() {
        let worst = run(&cpu).iter().zip(&want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp);
        assert!(worst < Some(1e-4), "{cpu}: {worst:?}");
    }
}
