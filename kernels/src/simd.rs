//! Vector instructions, chosen at run time.
//!
//! A kernel is written once, over [`Simd`], and inlined into a function that is compiled for one
//! instruction set. So its plain loops are vectorized for that set too.

/// An instruction set. A value of the type is proof that the processor has it.
pub trait Simd: Copy {
    type Vector: Copy;
    const LANES: usize;
    /// Whether there are 32 vector registers, and not 16.
    const HAS_MANY_REGISTERS: bool;

    fn splat(self, value: f32) -> Self::Vector;

    /// The first of some bf16 numbers, given by their bits.
    fn widen(self, bits: &[u16]) -> Self::Vector;

    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `a * b + c`, fused if that takes one instruction.
    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }
}

/// Work that can be compiled for any instruction set. `run`, and all that it calls, must be `#[inline(always)]`.
pub trait Vectorized {
    fn run<S: Simd>(self, simd: S);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Baseline,
}

impl InstructionSet {
    /// Those that this processor has, best first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let extensions = {
            let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
            [
                is_x86_feature_detected!("avx512f").then_some(Self::Avx512(Avx512(()))),
                has_avx2.then_some(Self::Avx2(Avx2(()))),
            ]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let extensions: [Option<Self>; 0] = [];
        extensions.into_iter().flatten().chain([Self::Baseline])
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::Baseline)
    }

    pub fn run(self, work: impl Vectorized) {
        match self {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the token was made only after the features were detected.
            Self::Avx512(simd) => unsafe { simd.run(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Self::Avx2(simd) => unsafe { simd.run(work) },
            Self::Baseline => work.run(Baseline),
        }
    }
}

/// What every processor of the architecture has: SSE2, or NEON.
#[derive(Clone, Copy)]
struct Baseline;

impl Simd for Baseline {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const HAS_MANY_REGISTERS: bool = cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    fn widen(self, bits: &[u16]) -> [f32; 4] {
        std::array::from_fn(|lane| widen(bits[lane]))
    }

    #[inline(always)]
    fn mul_add(self, a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|lane| self.scalar_mul_add(a[lane], b[lane], c[lane]))
    }

    #[inline(always)]
    fn scalar_mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }
    }
}

macro_rules! x86_extension {
    ($name:ident, $features:literal, $vector:ident, $lanes:literal, $splat:ident, $mul_add:ident, $extend:ident, $shift:ident) => {
        #[cfg(target_arch = "x86_64")]
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name(());

        #[cfg(target_arch = "x86_64")]
        impl $name {
            #[target_feature(enable = $features)]
            fn run(self, work: impl Vectorized) {
                work.run(self);
            }
        }

        #[cfg(target_arch = "x86_64")]
        impl Simd for $name {
            type Vector = std::arch::x86_64::$vector;
            const LANES: usize = $lanes;
            const HAS_MANY_REGISTERS: bool = $lanes == 16;

            #[inline(always)]
            fn splat(self, value: f32) -> Self::Vector {
                // SAFETY: `self` proves that the processor has the instruction.
                unsafe { std::arch::x86_64::$splat(value) }
            }

            #[inline(always)]
            fn widen(self, bits: &[u16]) -> Self::Vector {
                use std::arch::x86_64::{$extend, $shift};
                let bits = &bits[..$lanes];
                // SAFETY: as above. There is a number for each lane, and any bits are valid floats.
                unsafe {
                    std::mem::transmute::<_, Self::Vector>($shift::<16>($extend(std::ptr::read_unaligned(
                        bits.as_ptr().cast(),
                    ))))
                }
            }

            #[inline(always)]
            fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
                // SAFETY: as above.
                unsafe { std::arch::x86_64::$mul_add(a, b, c) }
            }
        }
    };
}

x86_extension!(Avx2, "avx2,fma", __m256, 8, _mm256_set1_ps, _mm256_fmadd_ps, _mm256_cvtepu16_epi32, _mm256_slli_epi32);
x86_extension!(
    Avx512,
    "avx512f,avx2,fma",
    __m512,
    16,
    _mm512_set1_ps,
    _mm512_fmadd_ps,
    _mm512_cvtepu16_epi32,
    _mm512_slli_epi32
);

/// The bf16 number that has these bits.
#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// 2ˣ for an x that is not far above zero, within a few ulp. It is 0 below -126, and NaN for NaN.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: f32) -> f32 {
    // Adding this rounds x to a whole number, which then stands in the low bits.
    const SHIFT: f32 = 12_582_912.0;
    // The Taylor series of 2ᶠ, highest power first: ln(2)ⁿ / n!.
    const SERIES: [f32; 7] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 2.402_265e-1, std::f32::consts::LN_2, 1.0];
    let shifted = x + SHIFT;
    let fraction = x - (shifted - SHIFT);
    let mut power = SERIES[0];
    for coefficient in &SERIES[1..] {
        power = simd.scalar_mul_add(power, fraction, *coefficient);
    }
    let scale = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -126.0 { 0.0 } else { power * scale }
}
