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

    /// Converts the first `LANES` bf16 numbers, which are given by their bits, to f32.
    fn widen(self, bits: &[u16]) -> Self::Vector;

    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(a, self.splat(1.0), b)
    }

    #[inline(always)]
    fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
        std::array::from_fn(|row| std::array::from_fn(|column| square[column][row]))
    }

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
    /// The instruction sets that this processor has, best first.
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

    /// The best instruction set whose vectors have at most 256 bits.
    pub fn best_narrow() -> Self {
        match Self::best() {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => Self::available().nth(1).unwrap_or(Self::Baseline),
            best => best,
        }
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

            #[inline(always)]
            fn transpose(self, square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
                // SAFETY: as above.
                unsafe { transpose_with_avx(square) }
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

/// # Safety
/// The processor must have AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_with_avx(square: [[f32; 8]; 8]) -> [[f32; 8]; 8] {
    use std::arch::x86_64::{_mm256_loadu2_m128, _mm256_storeu_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps};
    let mut result = [[0.0; 8]; 8];
    for half in [0, 4] {
        // SAFETY: the caller's promise. Each load has four floats before it, and each store eight.
        unsafe {
            // Rows n and n + 4 share a register, and each half of the registers is transposed by itself.
            let a = _mm256_loadu2_m128(square[4][half..].as_ptr(), square[0][half..].as_ptr());
            let b = _mm256_loadu2_m128(square[5][half..].as_ptr(), square[1][half..].as_ptr());
            let c = _mm256_loadu2_m128(square[6][half..].as_ptr(), square[2][half..].as_ptr());
            let d = _mm256_loadu2_m128(square[7][half..].as_ptr(), square[3][half..].as_ptr());
            let (ac_low, ac_high) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
            let (bd_low, bd_high) = (_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
            _mm256_storeu_ps(result[half].as_mut_ptr(), _mm256_unpacklo_ps(ac_low, bd_low));
            _mm256_storeu_ps(result[half + 1].as_mut_ptr(), _mm256_unpackhi_ps(ac_low, bd_low));
            _mm256_storeu_ps(result[half + 2].as_mut_ptr(), _mm256_unpacklo_ps(ac_high, bd_high));
            _mm256_storeu_ps(result[half + 3].as_mut_ptr(), _mm256_unpackhi_ps(ac_high, bd_high));
        }
    }
    result
}

/// Prefetches the cache line at `address`.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it is only a hint, which is harmless at any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The shapes of AVX-512 in plain code, so that tests reach them on any processor.
#[cfg(test)]
#[derive(Clone, Copy)]
pub struct Emulated512;

#[cfg(test)]
impl Simd for Emulated512 {
    type Vector = [f32; 16];
    const LANES: usize = 16;
    const HAS_MANY_REGISTERS: bool = true;

    fn splat(self, value: f32) -> [f32; 16] {
        [value; 16]
    }

    fn widen(self, bits: &[u16]) -> [f32; 16] {
        std::array::from_fn(|lane| widen(bits[lane]))
    }

    fn mul_add(self, a: [f32; 16], b: [f32; 16], c: [f32; 16]) -> [f32; 16] {
        std::array::from_fn(|lane| a[lane] * b[lane] + c[lane])
    }
}

/// The bf16 number that has these bits.
#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// 2ˣ for an x that is not far above zero, within a few ulp. It is 0 below -126, and NaN for NaN.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: f32) -> f32 {
    // Adding this rounds x to a whole number, which is then in the low bits.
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
