//! KV caches, and the operations that read them.

mod blocks;
pub mod flash;
mod kv_cache;
pub mod latent;
mod latent_page;
pub mod paged;
mod scorer;
pub mod select;
mod softmax;
mod split;
mod terms;

use std::marker::PhantomData;

use half::f16;
use hf2q_graph::KvType;

pub use self::blocks::StepBlocks;
use self::kv_cache::KvElement;
pub use self::kv_cache::PagedCache;
pub use self::split::Partials;
pub use self::terms::DecodedTerms;
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, Vector, store_part};

/// A kernel that is also compiled for each type of KV cache.
trait KvKernel {
    /// Must be `#[inline(always)]`.
    fn run<S: Simd, E: KvElement>(self, s: S, dispatch: IsaDispatch);
}

fn run_kv_kernel(dispatch: IsaDispatch, kv_type: KvType, kernel: impl KvKernel) {
    match kv_type {
        KvType::F32 => dispatch.run(Typed(kernel, dispatch, PhantomData::<f32>)),
        KvType::F16 => dispatch.run(Typed(kernel, dispatch, PhantomData::<f16>)),
        KvType::Q8 => dispatch.run(Typed(kernel, dispatch, PhantomData::<i8>)),
    }
}

struct Typed<R, E>(R, IsaDispatch, PhantomData<E>);

impl<R: KvKernel, E: KvElement> Kernel for Typed<R, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.0.run::<S, E>(s, self.1);
    }
}

#[inline(always)]
fn divide<S: Simd>(s: S, sums: &[Vector], total: f32, target: &mut [f32]) {
    for (sums, target) in sums.iter().zip(target.chunks_mut(LANES)) {
        store_part(s, s.div(s.load(sums), s.splat(total)), target);
    }
}
