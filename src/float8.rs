//! Encoding and decoding of the 8-bit floats, for which Rust has no types.

/// The layout of an 8-bit float: a sign bit, an exponent and a fraction, as in the OCP 8-bit floating point
/// specification.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    fraction_bits: i32,
    /// The exponent of the smallest normal number, which is also that of the subnormal numbers.
    least_exponent: i32,
    /// The bits of the largest finite number.
    greatest: u8,
    infinity: Option<u8>,
    nan: u8,
}

pub(crate) const E4M3FN: Format =
    Format { fraction_bits: 3, least_exponent: -6, greatest: 0x7E, infinity: None, nan: 0x7F };
pub(crate) const E5M2: Format =
    Format { fraction_bits: 2, least_exponent: -14, greatest: 0x7B, infinity: Some(0x7C), nan: 0x7E };

const SIGN: u8 = 0x80;

impl Format {
    /// The largest finite number.
    pub fn greatest(self) -> f64 {
        self.decode(self.greatest)
    }

    pub fn decode(self, bits: u8) -> f64 {
        let magnitude = match bits & !SIGN {
            finite if finite <= self.greatest => {
                // The subnormal numbers have the same spacing as the smallest normal numbers.
                let doublings = (i32::from(finite) >> self.fraction_bits).max(1) - 1;
                f64::from(i32::from(finite) - (doublings << self.fraction_bits)) * self.spacing(doublings)
            }
            special if Some(special) == self.infinity => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest number, with ties to even. Returns `None` if the value overflows a format that has no
    /// infinity.
    pub fn encode(self, value: f64) -> Option<u8> {
        if value.is_nan() {
            return Some(self.nan);
        }
        let exponent = (value.abs().to_bits() >> (f64::MANTISSA_DIGITS - 1)) as i32 - (f64::MAX_EXP - 1);
        let doublings = (exponent - self.least_exponent).clamp(0, i32::from(self.greatest >> self.fraction_bits));
        let bits =
            f64::from(doublings << self.fraction_bits) + (value.abs() / self.spacing(doublings)).round_ties_even();
        let magnitude = if bits <= self.greatest.into() { bits as u8 } else { self.infinity? };
        Some(if value.is_sign_negative() { magnitude | SIGN } else { magnitude })
    }

    /// The distance between adjacent numbers whose exponent is `doublings` above the smallest.
    fn spacing(self, doublings: i32) -> f64 {
        2f64.powi(self.least_exponent - self.fraction_bits + doublings)
    }
}
