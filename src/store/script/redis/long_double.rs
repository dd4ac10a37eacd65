//! The arithmetic of `INCRBYFLOAT`. Redis does it in C's `long double`, which on x86 has a 64-bit
//! mantissa, and prints 17 decimals. With a double, 0.1 + 0.2 would not be 0.3.

use super::{RedisResult, quoted, unsupported};

pub const NOT_A_FLOAT: &str = "ERR value is not a valid float";
const DECIMALS: usize = 17;

#[derive(Clone, Copy)]
pub enum LongDouble {
    Zero,
    /// The value is `mantissa * 2^exponent`, and the mantissa's highest bit is set.
    Finite {
        is_negative: bool,
        mantissa: u64,
        exponent: i32,
    },
    Infinite,
}

impl LongDouble {
    /// Parses as `strtold` does, and fails with `error` where Redis does.
    pub fn parse(word: &[u8], error: &str) -> RedisResult<Self> {
        let text = str::from_utf8(word).or(Err(error))?.to_ascii_lowercase();
        let digits = text.strip_prefix(['+', '-']).unwrap_or(&text);
        let out_of_range = || unsupported(format_args!("a float such as {}", quoted(word)));
        if matches!(digits, "inf" | "infinity") {
            return Ok(Self::Infinite);
        } else if digits.strip_prefix("0x").is_some_and(starts_as_hexadecimal) {
            return Err(out_of_range());
        } else if !text.parse::<f64>().is_ok_and(|it| !it.is_nan()) {
            return Err(error.into());
        }
        let (numerator, denominator) = fraction_of(digits).ok_or_else(out_of_range)?;
        // Long division goes on until there are bits to spare for rounding.
        let (mut quotient, mut rest, mut exponent) =
            (numerator / denominator, numerator % denominator, 0);
        while rest > 0 && quotient < 1 << 66 {
            quotient = 2 * quotient + 2 * rest / denominator;
            (rest, exponent) = (2 * rest % denominator, exponent - 1);
        }
        Ok(Self::rounded(
            text.starts_with('-'),
            quotient | u128::from(rest > 0),
            exponent,
        ))
    }

    /// Rounds `bits * 2^exponent` to 64 bits.
    fn rounded(is_negative: bool, bits: u128, exponent: i32) -> Self {
        let excess = 64 - bits.leading_zeros().cast_signed();
        let mantissa = match excess {
            -64 => return Self::Zero,
            ..=0 => bits << excess.unsigned_abs(),
            _ => shift_to_nearest(bits, excess.unsigned_abs()),
        };
        // Rounding up may carry into a 65th bit.
        let carry = (mantissa >> 64) as u32;
        Self::Finite {
            is_negative,
            mantissa: (mantissa >> carry) as u64,
            exponent: exponent + excess + carry.cast_signed(),
        }
    }

    fn plus(self, other: Self) -> Self {
        let (a, b) = match (self, other) {
            (Self::Infinite, _) | (_, Self::Infinite) => return Self::Infinite,
            (Self::Zero, it) | (it, Self::Zero) => return it,
            (a, b) => (a, b),
        };
        let exponent = a.exponent().max(b.exponent());
        let sum = a.in_units_of(exponent - 62) + b.in_units_of(exponent - 62);
        Self::rounded(sum < 0, sum.unsigned_abs(), exponent - 62)
    }

    fn exponent(self) -> i32 {
        match self {
            Self::Finite { exponent, .. } => exponent,
            Self::Zero | Self::Infinite => 0,
        }
    }

    /// The value over `2^unit`. Its lowest bit is set if any are cut off, so that a sum rounds right.
    fn in_units_of(self, unit: i32) -> i128 {
        let Self::Finite {
            is_negative,
            mantissa,
            exponent,
        } = self
        else {
            return 0;
        };
        let (bits, cut) = (i128::from(mantissa) << 62, (unit + 62 - exponent).min(127));
        let units = bits >> cut | i128::from(bits >> cut << cut != bits);
        if is_negative { -units } else { units }
    }
}

fn starts_as_hexadecimal(digits: &str) -> bool {
    digits.starts_with(|it: char| it.is_ascii_hexdigit() || it == '.')
}

/// A decimal number with no sign as a fraction, unless that takes more than 127 bits.
fn fraction_of(digits: &str) -> Option<(u128, u128)> {
    let (digits, power) = digits.split_once('e').unwrap_or((digits, "0"));
    let (whole, decimals) = digits.split_once('.').unwrap_or((digits, ""));
    let decimals = decimals.trim_end_matches('0');
    let number: u128 = ["0", whole, decimals].concat().parse().ok()?;
    let power = (power.parse::<i32>().ok()?).checked_sub(decimals.len().try_into().ok()?)?;
    let scale = 10_u128.checked_pow(power.unsigned_abs())?;
    match power {
        0.. => Some((number.checked_mul(scale)?, 1)),
        _ => Some((number, scale)),
    }
}

/// Divides by `2^count`. A tie goes to the even neighbour.
fn shift_to_nearest(bits: u128, count: u32) -> u128 {
    let Some(kept) = bits.checked_shr(count) else {
        return 0;
    };
    let (cut, half) = (bits - (kept << count), 1 << (count - 1));
    kept + u128::from(cut > half || cut == half && kept % 2 == 1)
}

/// The sum as Redis stores it.
pub fn sum(a: LongDouble, b: LongDouble) -> RedisResult<String> {
    let (is_negative, mantissa, exponent) = match a.plus(b) {
        LongDouble::Zero => return Ok("0".into()),
        LongDouble::Infinite => return Err("ERR increment would produce NaN or Infinity".into()),
        LongDouble::Finite {
            is_negative,
            mantissa,
            exponent,
        } => (is_negative, u128::from(mantissa), exponent),
    };
    let one = 10_u128.pow(DECIMALS as u32);
    let (whole, decimals) = match exponent {
        65.. => return Err(unsupported("a float of over 38 digits")),
        0.. => (mantissa << exponent, 0),
        _ => {
            let scaled = shift_to_nearest(mantissa * one, exponent.unsigned_abs());
            (scaled / one, scaled % one)
        }
    };
    let sign = if is_negative && whole + decimals > 0 {
        "-"
    } else {
        ""
    };
    let text = format!("{sign}{whole}.{decimals:0DECIMALS$}");
    Ok(text.trim_end_matches('0').trim_end_matches('.').into())
}
