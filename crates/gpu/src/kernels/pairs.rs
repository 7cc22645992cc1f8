//! Joins small kernels that need nothing of each other into one dispatch, so that they run side by side. A mixture's
//! router and its choice then take no time beside the shared expert's two matmuls.
//! Invariant: a kernel gives the same bits in a pair as alone.

use std::collections::{HashSet, VecDeque};

use minijinja::{Value, context};

use super::launch::Launch;
use super::{Binding, GpuKernel, Resource};

pub const PAIR: &str = "pair.wgsl";
/// How many kernels a kernel may overtake to join another.
const LOOK_AHEAD: usize = 5;
/// A kernel with more workgroups for each row fills a GPU alone.
const MOST_ACROSS: usize = 512;
/// Metal has 31, and wgpu keeps two.
pub const MOST_BINDINGS: usize = 29;

pub(super) fn join(kernels: Vec<GpuKernel>) -> Vec<GpuKernel> {
    let mut waiting = VecDeque::from(kernels);
    let mut joined = Vec::new();
    while let Some(first) = waiting.pop_front() {
        let can_join = |&nth: &usize| {
            let mut overtaken = waiting.range(..nth).chain([&first]);
            are_alike(&first, &waiting[nth])
                && !overtaken.any(|other| must_stay_in_order(other, &waiting[nth]))
        };
        let second = (0..waiting.len().min(LOOK_AHEAD)).find(can_join).and_then(|nth| waiting.remove(nth));
        joined.push(match second {
            Some(second) => pair(first, second),
            None => first,
        });
    }
    joined
}

fn are_alike(a: &GpuKernel, b: &GpuKernel) -> bool {
    [a, b].iter().all(|kernel| kernel.can_pair && kernel.launch.across <= MOST_ACROSS)
        && a.launch.rows == b.launch.rows
        && a.launch.grid == b.launch.grid
        && a.bindings.len() + b.bindings.len() <= MOST_BINDINGS
}

pub fn must_stay_in_order(a: &GpuKernel, b: &GpuKernel) -> bool {
    let clash = |a: &Binding, b: &Binding| {
        (a.is_written || b.is_written)
            && match (&a.resource, &b.resource) {
                (Resource::Value(a), Resource::Value(b)) => a == b,
                (Resource::KvCache { cache: a, .. }, Resource::KvCache { cache: b, .. }) => a == b,
                (Resource::Recurrent(a), Resource::Recurrent(b)) => a == b,
                (Resource::Scratch(a, _), Resource::Scratch(b, _)) => a == b,
                (Resource::Experts(a), Resource::Experts(b)) => a == b,
                _ => false,
            }
    };
    a.bindings.iter().any(|a| b.bindings.iter().any(|b| clash(a, b)))
}

fn pair(first: GpuKernel, second: GpuKernel) -> GpuKernel {
    let threads = first.threads.max(second.threads);
    let [a, b] = [first.launch, second.launch];
    let half = |kernel: &GpuKernel, first_binding: usize| {
        context! { template => kernel.template, threads, first_binding, is_half => true, ..kernel.arguments.clone() }
    };
    let halves = Value::from_iter([half(&first, 0), half(&second, first.bindings.len())]);
    GpuKernel {
        template: PAIR,
        arguments: context! { halves, threads, first_tiles => a.across },
        key: format!("{} beside {}", first.key, second.key),
        name: format!("{}, beside {}", first.name, second.name),
        bindings: first.bindings.into_iter().chain(second.bindings).collect(),
        threads,
        can_pair: false,
        probed_subgroup: None,
        launch: Launch {
            across: a.across + b.across,
            is_divisible: false,
            work: [0, 1].map(|nth| a.work[nth] + b.work[nth]),
            ..a
        },
    }
}

/// `source`, with `suffix` after each name that it declares outside its functions, so that two can share a module.
pub fn renamed(source: &str, suffix: &str) -> String {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let code = || source.lines().flat_map(|line| [line.split("//").next().unwrap_or(line), "\n"]);
    // Each is a word, which may be empty, and the mark that ends it.
    let pieces = || {
        code()
            .flat_map(|line| line.split_inclusive(|c| !is_in_name(c)))
            .map(|piece| piece.split_at(piece.trim_end_matches(|c| !is_in_name(c)).len()))
    };
    let mut names = HashSet::new();
    let mut depth = 0;
    let mut is_declaring = false;
    let mut is_in_space = false;
    for (word, mark) in pieces() {
        if is_declaring && !is_in_space && !word.is_empty() {
            names.insert(word);
            is_declaring = false;
        }
        is_declaring |= depth == 0 && ["fn", "const", "struct", "alias", "var"].contains(&word);
        match mark {
            "{" => depth += 1,
            "}" => depth -= 1,
            "<" | ">" => is_in_space = is_declaring && mark == "<",
            _ => {}
        }
    }
    pieces().flat_map(|(word, mark)| [word, if names.contains(word) { suffix } else { "" }, mark]).collect()
}

#[cfg(test)]
mod tests {
    use super::renamed;

    #[test]
    fn only_the_names_of_the_module_are_changed() {
        let source = "// fn max\nvar<storage, read> a: array<u32>;\nfn f(x: u32) -> u32 { var y = a[x]; return max(y, 1u); }\n";
        let want = "\nvar<storage, read> a_b: array<u32>;\nfn f_b(x: u32) -> u32 { var y = a_b[x]; return max(y, 1u); }\n";
        assert_eq!(renamed(source, "_b"), want);
    }
}
