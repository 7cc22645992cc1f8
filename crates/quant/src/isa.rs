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
}

impl Isa {
    /// Every level, from the least to the most preferred.
    pub const ALL: [Isa; 5] = [Isa::Portable, Isa::Avx2, Isa::Avx2Vnni, Isa::Avx512, Isa::Avx512Vnni];

    /// Whether this processor runs every instruction of the level.
    #[cfg(target_arch = "x86_64")]
    pub fn is_supported(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Isa::Portable => true,
            Isa::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Isa::Avx2Vnni => Isa::Avx2.is_supported() && has!("avxvnni"),
            Isa::Avx512 => {
                Isa::Avx2.is_supported() && has!("avx512f") && has!("avx512bw") && has!("avx512vl")
            }
            Isa::Avx512Vnni => Isa::Avx512.is_supported() && has!("avx512vnni"),
        }
    }

    /// Whether this processor runs every instruction of the level.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn is_supported(self) -> bool {
        self == Isa::Portable
    }

    /// The best supported level that is no wider than `cap`, and uses VNNI only if `cap` does.
    pub fn best(cap: Option<Isa>) -> Isa {
        let allowed = |isa: &Isa| isa.is_supported() && cap.is_none_or(|cap| isa.is_within(cap));
        Isa::ALL.into_iter().rfind(allowed).unwrap_or(Isa::Portable)
    }

    fn is_within(self, cap: Isa) -> bool {
        self.vector_bits() <= cap.vector_bits() && (cap.has_vnni() || !self.has_vnni())
    }

    fn vector_bits(self) -> u32 {
        match self {
            Isa::Portable => 128,
            Isa::Avx2 | Isa::Avx2Vnni => 256,
            Isa::Avx512 | Isa::Avx512Vnni => 512,
        }
    }

    fn has_vnni(self) -> bool {
        matches!(self, Isa::Avx2Vnni | Isa::Avx512Vnni)
    }

    fn name(self) -> &'static str {
        match self {
            Isa::Portable => "portable",
            Isa::Avx2 => "avx2",
            Isa::Avx2Vnni => "avx2-vnni",
            Isa::Avx512 => "avx512",
            Isa::Avx512Vnni => "avx512-vnni",
        }
    }
}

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
    fn a_cap_excludes_wider_vectors_and_vnni() {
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
