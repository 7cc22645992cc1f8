//! The levels of vector instructions that kernels are compiled for, and which of them this
//! processor has.

use std::fmt;
use std::str::FromStr;

/// A level of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Whatever the compiler's target guarantees.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// [`Isa::Avx2`] and AVX-VNNI.
    Avx2Vnni,
    /// [`Isa::Avx2`] and AVX-512 F, BW and VL.
    Avx512,
    /// [`Isa::Avx512`] and AVX-512 VNNI.
    Avx512Vnni,
    /// [`Isa::Avx512Vnni`] and AMX's int8 matmuls, on Linux.
    Amx,
    /// AArch64's own vectors. They are guaranteed, so there [`Isa::Portable`] runs the same code.
    Neon,
    /// [`Isa::Neon`] and its int8 dot products.
    NeonDotprod,
    /// [`Isa::NeonDotprod`] and its int8 matmuls.
    NeonI8mm,
}

impl Isa {
    /// Every level, from the least to the most preferred.
    pub const ALL: [Isa; 9] = [
        Isa::Portable,
        Isa::Avx2,
        Isa::Avx2Vnni,
        Isa::Avx512,
        Isa::Avx512Vnni,
        Isa::Amx,
        Isa::Neon,
        Isa::NeonDotprod,
        Isa::NeonI8mm,
    ];

    /// Whether this processor runs every instruction of the level.
    pub fn is_supported(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => has!("avx2") && has!("fma") && has!("f16c") && has!("bmi1"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2Vnni => Isa::Avx2.is_supported() && has!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => {
                Isa::Avx2.is_supported() && has!("avx512f") && has!("avx512bw") && has!("avx512vl")
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => Isa::Avx512.is_supported() && has!("avx512vnni"),
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Isa::Amx => Isa::Avx512Vnni.is_supported() && *HAS_AMX,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => true,
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDotprod => has!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm => has!("dotprod") && has!("i8mm"),
            _ => self == Isa::Portable,
        }
    }

    /// The best supported level that is no wider than `cap`, and has no int8 instructions that `cap` lacks.
    pub fn best(cap: Option<Isa>) -> Isa {
        // Apple's cores multiply matrices no faster than they take dot products, which need less shuffling.
        let is_apple_silicon = cfg!(all(target_vendor = "apple", target_arch = "aarch64"));
        let cap = if is_apple_silicon { cap.or(Some(Isa::NeonDotprod)) } else { cap };
        let allowed = |isa: &Isa| isa.is_supported() && cap.is_none_or(|cap| isa.is_within(cap));
        Isa::ALL.into_iter().rfind(allowed).unwrap_or(Isa::Portable)
    }

    fn is_within(self, cap: Isa) -> bool {
        self.vector_bits() <= cap.vector_bits() && self.int8_rank() <= cap.int8_rank()
    }

    fn vector_bits(self) -> u32 {
        match self {
            Isa::Portable => 0,
            Isa::Neon | Isa::NeonDotprod | Isa::NeonI8mm => 128,
            Isa::Avx2 | Isa::Avx2Vnni => 256,
            Isa::Avx512 | Isa::Avx512Vnni | Isa::Amx => 512,
        }
    }

    /// 1 with dot products, and 2 with matmuls too.
    fn int8_rank(self) -> u32 {
        match self {
            Isa::Portable | Isa::Avx2 | Isa::Avx512 | Isa::Neon => 0,
            Isa::Avx2Vnni | Isa::Avx512Vnni | Isa::NeonDotprod => 1,
            Isa::Amx | Isa::NeonI8mm => 2,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::Avx2Vnni => "avx2-vnni",
            Isa::Avx512 => "avx512",
            Isa::Avx512Vnni => "avx512-vnni",
            Isa::Amx => "amx",
            Isa::Neon => "neon",
            Isa::NeonDotprod => "neon-dotprod",
            Isa::NeonI8mm => "neon-i8mm",
        }
    }
}

/// Rust cannot detect AMX yet. Linux must also be asked, once, to save the tiles with each thread.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
#[allow(unsafe_code)]
static HAS_AMX: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    const TILE_AND_INT8: u32 = 3 << 24;
    const ARCH_PRCTL: isize = 158;
    const REQUEST_PERMISSION: usize = 0x1023;
    const TILE_DATA: usize = 18;
    // SAFETY: a processor with AVX-512 has this leaf, and the call touches none of the program's memory.
    unsafe {
        let mut status = ARCH_PRCTL;
        if std::arch::x86_64::__cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8 {
            std::arch::asm!(
                "syscall",
                inout("rax") status, in("rdi") REQUEST_PERMISSION, in("rsi") TILE_DATA,
                out("rcx") _, out("r11") _, options(nostack),
            );
        }
        status == 0
    }
});

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Isa`]'s.
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not an instruction set: use one of {names}", names = Isa::ALL.map(Isa::name).join(", "))]
pub struct UnknownIsa(pub String);

impl FromStr for Isa {
    type Err = UnknownIsa;

    fn from_str(text: &str) -> Result<Isa, UnknownIsa> {
        let bare = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        let wanted = bare(text);
        if wanted == "scalar" {
            return Ok(Isa::Portable);
        }
        Isa::ALL.into_iter().find(|isa| bare(isa.name()) == wanted).ok_or_else(|| UnknownIsa(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        for isa in Isa::ALL {
            assert_eq!(isa.to_string().parse::<Isa>().unwrap(), isa);
        }
        for (text, isa) in
            [("AVX-512_VNNI", Isa::Avx512Vnni), ("avx2vnni", Isa::Avx2Vnni), ("Scalar", Isa::Portable)]
        {
            assert_eq!(text.parse::<Isa>().unwrap(), isa);
        }
        assert!("sse9".parse::<Isa>().unwrap_err().to_string().contains("avx512-vnni"));
    }

    #[test]
    fn a_cap_excludes_wider_vectors_and_later_int8_instructions() {
        assert!(!Isa::NeonI8mm.is_within(Isa::NeonDotprod) && !Isa::NeonDotprod.is_within(Isa::Neon));
        assert!(!Isa::Avx2Vnni.is_within(Isa::Avx512));
        assert!(!Isa::Avx512.is_within(Isa::Avx2Vnni));
        assert!(Isa::Avx2Vnni.is_within(Isa::Avx512Vnni));
        for cap in Isa::ALL {
            let best = Isa::best(Some(cap));
            assert!(best.is_supported() && best.is_within(cap));
            assert_eq!(best == cap, cap.is_supported());
        }
    }
}
