//! Runs a loop with the widest vectors that pay, where the processor has them.

/// `work` and what it calls must be `#[inline(always)]`, or they are compiled without the features.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn wide(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if hf2q_quant::Isa::Avx2.is_supported() {
        #[target_feature(enable = "avx2,fma")]
        fn enabled(work: impl FnOnce()) {
            work()
        }
        // SAFETY: `Isa::Avx2` stands for both of these features.
        return unsafe { enabled(work) };
    }
    work()
}
